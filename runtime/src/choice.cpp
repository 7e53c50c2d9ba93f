#include "choice.h"

#include "backends/onnxruntime.h"
#include "backends/openvino.h"
#include "backends/tensorrt.h"
#include "pipelines/probe.h"

namespace libfocus {
namespace {

#ifdef __x86_64__
constexpr bool kOnX86 = true;
#else
constexpr bool kOnX86 = false;
#endif

bool would_use_bf16(const Manifest& manifest) {
  return manifest.precision != "fp32" && cpu_has_bf16();
}

std::vector<std::string> cpu_backends(const Manifest& manifest) {
  if (!kOnX86) return {"onnxruntime"};
  // In fp32 the two are level, and OpenVINO would hold a decoder's floats at twice their size.
  if (manifest.decoder && manifest.integers.empty() && !would_use_bf16(manifest))
    return {"onnxruntime", "openvino"};
  return {"openvino", "onnxruntime"};
}

Backend open_openvino(const Folder& folder, int threads, const Warn& warn) {
  if (would_use_bf16(folder.manifest)) {
    try {
      return proven(folder, load_openvino(folder, true, threads));
    } catch (const Error& error) {
      if (error.kind != FOCUS_MISMATCH || folder.manifest.precision != "auto") throw;
      warn(text("bf16 is too coarse for this model, so fp32 is used. ", error.what()));
    }
  }
  return proven(folder, load_openvino(folder, false, threads));
}

Backend open_named(const Folder& folder, const std::string& name, int threads, const Warn& warn) {
  if (name == "tensorrt") return proven(folder, load_tensorrt(folder));
  if (name == "cuda") return proven(folder, load_onnxruntime_cuda(folder, threads));
  if (name == "openvino") return open_openvino(folder, threads, warn);
  if (name == "onnxruntime") return proven(folder, load_onnxruntime_cpu(folder, threads));
  throw BadArgument("There is no backend '", name,
                    "'. Choose from auto, cpu, tensorrt, cuda, openvino, onnxruntime.");
}

}  // namespace

Backend open_backend(const Folder& folder, const std::string& name, int threads, const Warn& warn) {
  std::string passed_over;
  const auto first_of = [&](const std::vector<std::string>& candidates) -> std::optional<Backend> {
    for (const std::string& candidate : candidates) {
      try {
        return open_named(folder, candidate, threads, warn);
      } catch (const Unavailable& error) {
        passed_over += text("\n  ", candidate, ": ", error.what());
      }
    }
    return {};
  };
  std::optional<Backend> backend;
  if (name != "cpu") backend = name == "auto" ? first_of({"tensorrt", "cuda"}) : first_of({name});
  if (!backend && (name == "auto" || name == "cpu")) {
    const std::string gpu_reasons = passed_over;
    backend = first_of(cpu_backends(folder.manifest));
    std::error_code ignored;
    const bool gpu_expected =
        folder.manifest.target != "cpu" || fs::exists("/dev/nvidiactl", ignored);
    if (backend && name == "auto" && gpu_expected) warn("Using the CPU, not a GPU." + gpu_reasons);
  }
  if (!backend) throw Unavailable("Backend ", name, " cannot run ", folder.path, ".", passed_over);
  return std::move(*backend);
}

}  // namespace libfocus
