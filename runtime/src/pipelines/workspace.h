// One context's named tensors, and the graphs that run on them.

#pragma once

#include "pipelines/ports.h"

namespace libfocus {

// Tensors stay where the graphs run until they are read.
class Workspace {
 public:
  Workspace(const Backend& backend, void* stream);

  // A buffer of at least `bytes`. One that grows loses its contents and its address.
  void* reserve(const std::string& name, size_t bytes);

  template <class T>
  void write(const std::string& name, const std::vector<T>& values) {
    write(name, values.data(), values.size() * sizeof(T), Memory::kHost);
  }
  void write(const std::string& name, const void* data, size_t bytes, Memory source);

  void swap(const std::string& one, const std::string& other);

  // `into` is filled by the next wait.
  void read(const Port& tensor, void* into);
  template <class T>
  std::vector<T> read(const Port& tensor) {
    std::vector<T> values(elements(tensor.shape));
    read(tensor, values.data());
    device->wait();
    return values;
  }

  // Makes room for these graphs, and prepares them to run. False if they were ready.
  bool bind(const std::vector<Ports>& graphs);
  void run(const std::string& graph);

  // Nothing is left running when this returns or throws, as it may use the caller's buffers.
  void finish(const std::function<void()>& work);

  const std::unique_ptr<Device> device;

 private:
  struct Buffer {
    Owned data;
    size_t bytes = 0;
  };
  Tensors tensors_for(const std::vector<Port>& ports);

  std::map<std::string, Buffer> buffers_;
  std::map<std::string, std::unique_ptr<Runner>> runners_;
  std::map<std::string, Ports> bound_;
};

}  // namespace libfocus
