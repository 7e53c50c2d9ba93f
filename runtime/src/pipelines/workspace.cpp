#include "pipelines/workspace.h"

#include <algorithm>

namespace libfocus {

Workspace::Workspace(const Backend& backend, void* stream) : device(backend.open_device(stream)) {
  for (const auto& [name, graph] : backend.graphs)
    if (name != kSelection) runners_[name] = graph->runner();
}

void* Workspace::reserve(const std::string& name, size_t bytes) {
  Buffer& buffer = buffers_[name];
  if (bytes > buffer.bytes) {
    device->wait();
    bound_.clear();
    buffer = {};  // freed first, as memory may be short
    buffer = {device->allocate(bytes), bytes};
  }
  return buffer.data.get();
}

void Workspace::write(const std::string& name, const void* data, size_t bytes, Memory source) {
  device->copy_in(reserve(name, bytes), data, bytes, source);
}

void Workspace::swap(const std::string& one, const std::string& other) {
  bound_.clear();
  std::swap(buffers_[one], buffers_[other]);
}

void Workspace::read(const Port& tensor, void* into) {
  device->copy(into, reserve(tensor.name, tensor.bytes()), tensor.bytes());
}

Tensors Workspace::tensors_for(const std::vector<Port>& ports) {
  Tensors tensors;
  for (const Port& port : ports)  // the focus layers attend to the selected tokens and no others
    tensors.push_back({port, reserve(port.name == "keys" ? "slots" : port.name, port.bytes())});
  return tensors;
}

// A buffer that grows for one graph unbinds the others, so this may take a second round.
bool Workspace::bind(const std::vector<Ports>& graphs) {
  const auto is_bound = [&](const Ports& ports) {
    return bound_.count(ports.graph) && bound_[ports.graph] == ports;
  };
  for (bool changed = false;; changed = true) {
    const auto next = std::find_if_not(graphs.begin(), graphs.end(), is_bound);
    if (next == graphs.end()) return changed;
    device->wait();
    bound_.erase(next->graph);
    runners_.at(next->graph)
        ->bind(tensors_for(next->inputs), tensors_for(next->outputs),
               [&](size_t bytes) { return reserve("scratch", bytes); });
    bound_[next->graph] = *next;
  }
}

void Workspace::run(const std::string& graph) { runners_.at(graph)->run(device->stream()); }

void Workspace::finish(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    bound_.clear();  // a run that fails leaves nothing to repeat
    device->wait();
    throw;
  }
  device->wait();
}

}  // namespace libfocus
