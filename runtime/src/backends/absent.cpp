// What answers for each library that CMake did not find.

#include "backends/cuda.h"
#include "backends/openvino.h"
#include "backends/tensorrt.h"

namespace libfocus {

[[noreturn, maybe_unused]] static void absent(const char* library) {
  throw Unavailable("libfocus was built without ", library, ". Install it, and run CMake again.");
}

#ifndef FOCUS_HAS_CUDA
Gpu find_gpu() { absent("CUDA"); }
Owned use_gpu(int) { absent("CUDA"); }
std::unique_ptr<Device> open_cuda_device(void*, bool) { absent("CUDA"); }
std::shared_ptr<SharedStream> open_shared_stream() { absent("CUDA"); }
#endif

#ifndef FOCUS_HAS_TENSORRT
Backend load_tensorrt(const Folder&) { absent("TensorRT"); }
Build tensorrt_build_here() { absent("TensorRT"); }
void build_tensorrt_engine(const fs::path&, const Profile&, const BuildSettings&,
                           const std::function<void(std::string_view)>&) {
  absent("TensorRT");
}
#endif

#ifndef FOCUS_HAS_OPENVINO
bool cpu_has_bf16() { return false; }
Backend load_openvino(const Folder&, bool, int) { absent("OpenVINO"); }
#endif

}  // namespace libfocus
