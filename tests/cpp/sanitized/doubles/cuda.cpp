// A strict stand-in for CUDA. Work is queued and runs only at a wait, memory starts as NaNs between
// guards, and kernels run through cuda_shim.cpp.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "doubles.h"

using Fields = std::map<std::string, std::string>;
using Work = std::vector<std::function<void()>>;

extern "C" int selection_size();
extern "C" bool launch(const void* kernel, unsigned blocks, unsigned tiles, unsigned threads,
                       const void* selection, int step);

struct Queue {
  std::deque<std::function<void()>> pending;
  size_t done = 0;

  void run_until(size_t count) {
    for (; done < count; ++done) {
      pending.front()();
      pending.pop_front();
    }
  }
  size_t end() const { return done + pending.size(); }
};

struct CUstream_st {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::optional<Work> captured;
};
struct CUevent_st {
  std::shared_ptr<Queue> queue;
  size_t position;
};
struct CUgraph_st : Work {};
struct CUgraphExec_st : Work {};

namespace {

constexpr size_t kGuard = 256, kMostPoisoned = 1 << 20;
constexpr unsigned char kPoison = 0xff;

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
};

std::recursive_mutex mutex;
Fields settings;
std::string calls;
std::map<const char*, Allocation> allocations;
std::vector<cudaStream_t> streams;

cudaMemoryType type_of(const void* pointer, size_t bytes) {
  const char* address = static_cast<const char*>(pointer);
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return cudaMemoryTypeUnregistered;
  const auto& [start, allocation] = *std::prev(next);
  if (address >= start + allocation.bytes) return cudaMemoryTypeUnregistered;
  doubles::require(address + bytes <= start + allocation.bytes, "past the end of an allocation");
  return allocation.type;
}

template <class Body>
cudaError_t call(const char* name, const char* logged, const Body& body) {
  const std::lock_guard lock(mutex);
  if (doubles::fails(name)) return cudaErrorUnknown;
  if (logged) (calls += logged) += ' ';
  body();
  return cudaSuccess;
}

cudaError_t allocate(const char* name, void** result, size_t bytes, cudaMemoryType type) {
  return call(name, "allocate", [&] {
    char* data =
        static_cast<char*>(std::aligned_alloc(kGuard, (bytes + 3 * kGuard) / kGuard * kGuard)) +
        kGuard;
    std::memset(data - kGuard, kPoison, kGuard + std::min(bytes, kMostPoisoned));
    std::memset(data + bytes, kPoison, kGuard);
    allocations[data] = {bytes, type};
    *result = data;
  });
}

cudaError_t release(void* pointer) {
  return call("release", nullptr, [&] {
    for (const cudaStream_t stream : streams) stream->queue->run_until(stream->queue->end());
    char* data = static_cast<char*>(pointer);
    for (const char* guard : {data - kGuard, data + allocations.at(data).bytes})
      doubles::require(std::count(guard, guard + kGuard, char(kPoison)) == kGuard,
                       "a guard was overwritten");
    allocations.erase(data);
    std::free(data - kGuard);
  });
}

}  // namespace

namespace doubles {

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "doubles: %s\n", rule);
  std::abort();
}

void require_on_device(const void* address, size_t bytes) {
  const std::lock_guard lock(mutex);
  require(type_of(address, bytes) == cudaMemoryTypeDevice, "not device memory");
}

std::string setting(const std::string& name) {
  const std::lock_guard lock(mutex);
  return settings[name];
}

bool fails(const std::string& name) {
  const std::lock_guard lock(mutex);
  if (settings["fail"] != name) return false;
  const int left = std::atoi(settings["after"].c_str());
  settings["after"] = std::to_string(left - 1);
  return left == 0;
}

void enqueue(cudaStream_t stream, const char* kind, std::function<void()> work) {
  const std::lock_guard lock(mutex);
  require(stream, "work on the default stream");
  if (stream->captured) return stream->captured->push_back(std::move(work));
  if (kind) (calls += kind) += ' ';
  stream->queue->pending.push_back(std::move(work));
}

bool is_capturing(cudaStream_t stream) { return stream->captured.has_value(); }
bool is_spoilt(cudaStream_t stream) { return is_capturing(stream) && setting("spoil") == "1"; }

}  // namespace doubles

// Takes new settings, and gives what has happened since the last time.
Fields control_doubles(const Fields& request) {
  const std::lock_guard lock(mutex);
  if (request.count("fail")) settings["after"] = "0";
  for (const auto& [key, value] : request) settings[key] = value;
  return {{"calls", std::exchange(calls, {})},
          {"live", std::to_string(allocations.size() + streams.size())}};
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the double was told to fail"; }

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return doubles::setting("gpu").empty() ? cudaErrorUnknown : cudaSuccess;
}
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  std::snprintf(properties->name, sizeof properties->name, "%s", doubles::setting("gpu").c_str());
  properties->major = 8, properties->minor = 6;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return allocate(__func__, data, bytes, cudaMemoryTypeDevice);
}
cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return allocate(__func__, data, bytes, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void* data) { return release(data); }
cudaError_t cudaFreeHost(void* data) { return release(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  return call(__func__, nullptr, [&] { found->type = type_of(pointer, 1); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return call(__func__, nullptr, [&] {
    const bool to_device = type_of(to, bytes) == cudaMemoryTypeDevice;
    const bool from_device = type_of(from, bytes) == cudaMemoryTypeDevice;
    doubles::require(to_device || from_device, "a copy within the host");
    doubles::enqueue(stream,
                     !to_device    ? "download"
                     : from_device ? "copy"
                                   : "upload",
                     [=] { std::memcpy(to, from, bytes); });
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  return call(__func__, nullptr, [&] {
    doubles::require(grid.x && grid.y && block.x && block.x <= 1024,
                     "a launch of no threads, or too many");
    const std::string selection(static_cast<char*>(arguments[0]), selection_size());
    doubles::enqueue(stream, "kernel", [=, step = *static_cast<int*>(arguments[1])] {
      doubles::require(launch(kernel, grid.x, grid.y, block.x, selection.data(), step),
                       "a barrier diverged");
    });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return call(__func__, nullptr, [&] { streams.push_back(*stream = new CUstream_st); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, nullptr, [&] {
    stream->queue->run_until(stream->queue->end());
    streams.erase(std::find(streams.begin(), streams.end(), stream));
    delete stream;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(__func__, nullptr, [&] {
    doubles::require(!stream->captured, "a wait during a capture");
    if (!stream->queue->pending.empty()) calls += "wait ";
    stream->queue->run_until(stream->queue->end());
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = new CUevent_st, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, nullptr, [&] { *event = {stream->queue, stream->queue->end()}; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return call(__func__, nullptr, [&] {
    doubles::enqueue(stream, nullptr,
                     [recorded = *event] { recorded.queue->run_until(recorded.position); });
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return call(__func__, "capture", [&] {
    doubles::require(!stream->captured, "a capture was left open");
    stream->captured.emplace();
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (doubles::is_spoilt(stream)) {
    stream->captured.reset();
    return *graph = nullptr, cudaErrorStreamCaptureInvalidated;
  }
  return call(__func__, nullptr,
              [&] { *graph = new CUgraph_st{*std::exchange(stream->captured, {})}; });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long) {
  return call(__func__, nullptr, [&] { *result = new CUgraphExec_st{*graph}; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return call(__func__, nullptr, [&] {
    doubles::enqueue(stream, "graph", [steps = Work(*graph)] {
      for (const auto& step : steps) step();
    });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }
