// The CUDA runtime, behind types that need none of its headers.

#pragma once

#include "backends/backend.h"

namespace libfocus {

struct Gpu {
  int index;
  int capability;    // 86 for SM 8.6
  std::string name;  // with the capability, as in a manifest's builds
};

Gpu find_gpu();  // the thread's current one
Owned use_gpu(int index);
std::unique_ptr<Device> open_cuda_device(void* stream, bool captures);

// For a library that works on one stream for good. Contexts take turns on it, with no wait.
class SharedStream {
 public:
  virtual ~SharedStream() = default;
  virtual void* get() const = 0;
  virtual void run_as_part_of(void* stream, const std::function<void()>& work) = 0;
};

std::shared_ptr<SharedStream> open_shared_stream();

}  // namespace libfocus
