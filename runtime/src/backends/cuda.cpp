#include "backends/cuda.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#define FOCUS_CUDA(function, ...) check(function(__VA_ARGS__), #function)

namespace libfocus {
namespace {

constexpr int kOldestCapability = 75;
constexpr size_t kStagingBytes = 4 << 20;

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw Failure(call, " failed: ", cudaGetErrorString(status), ".");
}

std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream;
  FOCUS_CUDA(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
  return {stream, cudaStreamDestroy};
}

class CudaDevice : public Device {
 public:
  CudaDevice(cudaStream_t hosts, bool captures)
      : own_stream_(new_stream()), stream_(hosts ? hosts : own_stream_.get()), captures_(captures) {
    void* staging;
    FOCUS_CUDA(cudaMallocHost, &staging, kStagingBytes);
    staging_.reset(static_cast<char*>(staging), cudaFreeHost);
  }

  Owned allocate(size_t bytes) override {
    void* data;
    FOCUS_CUDA(cudaMalloc, &data, bytes);
    return {data, cudaFree};
  }

  // From pageable memory, CUDA would wait for the stream whenever it liked.
  void copy_in(void* to, const void* from, size_t bytes, Memory source) override {
    if (source == Memory::kDevice) return copy(to, from, bytes);
    for (size_t done = 0, part; done < bytes; done += part, staged_ += part) {
      if (staged_ == kStagingBytes) wait();
      part = std::min(bytes - done, kStagingBytes - staged_);
      std::memcpy(staging_.get() + staged_, static_cast<const char*>(from) + done, part);
      copy(static_cast<char*>(to) + done, staging_.get() + staged_, part);
    }
  }

  void copy(void* to, const void* from, size_t bytes) override {
    FOCUS_CUDA(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, stream_);
  }

  // Pinned and managed memory, as a Jetson's cameras fill, may be called either.
  void check_pointer(const void* pointer, Memory memory) const override {
    cudaPointerAttributes found;
    FOCUS_CUDA(cudaPointerGetAttributes, &found, pointer);
    if (memory == Memory::kHost && found.type == cudaMemoryTypeDevice)
      throw BadArgument("A buffer is marked FOCUS_HOST, and is in the GPU's memory.");
    if (memory == Memory::kDevice && found.type == cudaMemoryTypeUnregistered)
      throw BadArgument("A buffer is marked FOCUS_DEVICE, and is not memory that CUDA knows.");
  }

  void select(const SelectionSizes& sizes, const SelectionData& data) override {
    check(cudaError_t(launch_selection(sizes, data, stream_)), "The selection kernel");
  }
  size_t scratch_to_select(const SelectionSizes& sizes) const override {
    return selection_scratch_bytes(sizes);
  }

  // The first run after a change does work that cannot be captured, and outdates the graph.
  void run(const std::function<void()>& work, bool repeats) override {
    if (!repeats || !captures_) {
      graph_.reset();
      return work();
    }
    if (!graph_) graph_ = capture(work);
    if (!graph_) return work();
    FOCUS_CUDA(cudaGraphLaunch, graph_.get(), stream_);
  }

  void wait() override {
    FOCUS_CUDA(cudaStreamSynchronize, stream_);
    staged_ = 0;
  }
  void* stream() const override { return stream_; }

 private:
  // On our own stream, as the host's may be taking other threads' work. Relaxed, so that what the
  // host allocates meanwhile does not fail. Null if the capture was spoilt, as any thread that
  // waits for the whole GPU can do.
  std::shared_ptr<CUgraphExec_st> capture(const std::function<void()>& work) {
    FOCUS_CUDA(cudaStreamBeginCapture, own_stream_.get(), cudaStreamCaptureModeRelaxed);
    const cudaStream_t usual = std::exchange(stream_, own_stream_.get());
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    stream_ = usual;
    cudaGraph_t recorded = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(own_stream_.get(), &recorded);
    const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> owner(recorded,
                                                                          cudaGraphDestroy);
    if (ended == cudaErrorStreamCaptureInvalidated) {
      cudaGetLastError();
      return nullptr;
    }
    if (failure) std::rethrow_exception(failure);
    check(ended, "cudaStreamEndCapture");
    cudaGraphExec_t graph;
    FOCUS_CUDA(cudaGraphInstantiateWithFlags, &graph, recorded, 0);
    return {graph, cudaGraphExecDestroy};
  }

  std::shared_ptr<CUstream_st> own_stream_;
  cudaStream_t stream_;
  bool captures_;
  std::shared_ptr<char> staging_;
  size_t staged_ = 0;
  std::shared_ptr<CUgraphExec_st> graph_;
};

class CudaSharedStream : public SharedStream {
 public:
  CudaSharedStream() : stream_(new_stream()) {
    cudaEvent_t event;
    FOCUS_CUDA(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    event_.reset(event, cudaEventDestroy);
  }

  void* get() const override { return stream_.get(); }

  void run_as_part_of(void* stream, const std::function<void()>& work) override {
    const std::lock_guard turn(mutex_);
    follow(stream_.get(), cudaStream_t(stream));
    try {
      work();
    } catch (...) {
      cudaStreamSynchronize(stream_.get());  // part of it may still be using the caller's buffers
      throw;
    }
    follow(cudaStream_t(stream), stream_.get());
  }

 private:
  void follow(cudaStream_t later, cudaStream_t earlier) {
    FOCUS_CUDA(cudaEventRecord, event_.get(), earlier);
    FOCUS_CUDA(cudaStreamWaitEvent, later, event_.get(), 0);
  }

  std::mutex mutex_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace

Gpu find_gpu() {
  int index = 0;
  cudaDeviceProp properties;
  cudaError_t status = cudaGetDevice(&index);
  if (status == cudaSuccess) status = cudaGetDeviceProperties(&properties, index);
  if (status != cudaSuccess)
    throw Unavailable("No NVIDIA GPU with a working driver was found: ", cudaGetErrorString(status),
                      ".");
  const Gpu gpu{index, 10 * properties.major + properties.minor,
                text(properties.name, " (SM ", properties.major, ".", properties.minor, ")")};
  if (gpu.capability < kOldestCapability)
    throw Unavailable(gpu.name, " is older than SM 7.5, the oldest supported.");
  return gpu;
}

Owned use_gpu(int index) {
  int earlier;
  FOCUS_CUDA(cudaGetDevice, &earlier);
  FOCUS_CUDA(cudaSetDevice, index);
  if (earlier == index) return nullptr;
  return {nullptr, [earlier](void*) { cudaSetDevice(earlier); }};
}

std::unique_ptr<Device> open_cuda_device(void* stream, bool captures) {
  return std::make_unique<CudaDevice>(cudaStream_t(stream), captures);
}

std::shared_ptr<SharedStream> open_shared_stream() { return std::make_shared<CudaSharedStream>(); }

}  // namespace libfocus
