// Gives ONNX Runtime's CPU build a "CUDA provider" that queues its runs on the double's streams.

#include <onnxruntime_c_api.h>

#include <map>
#include <mutex>

#include "doubles.h"

extern "C" const OrtApiBase* __real_OrtGetApiBase() noexcept;

// Its CPU detection loses 32 bytes, once.
extern "C" const char* __lsan_default_suppressions() { return "leak:cpuinfo_x86_linux_init"; }

// It is not instrumented, so its own atomics are unseen, and a tail call leaves one unlock with us.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libonnxruntime.so\nmutex:OrtRelease";
}

struct OrtCUDAProviderOptionsV2 {
  cudaStream_t stream;
};

namespace {

const OrtApi& real() { return *__real_OrtGetApiBase()->GetApi(ORT_API_VERSION); }

std::mutex mutex;
std::map<const void*, cudaStream_t> streams;  // of session options, then of their sessions

cudaStream_t& stream_of(const void* owner) {
  const std::lock_guard lock(mutex);
  return streams[owner];
}

void require_on_device(const OrtValue* value) {
  void* data;
  size_t bytes;
  doubles::require(!real().GetTensorMutableData(const_cast<OrtValue*>(value), &data) &&
                       !real().GetTensorSizeInBytes(value, &bytes),
                   "not a tensor");
  doubles::require_on_device(data, bytes);
}

OrtStatus* run(OrtSession* session, const OrtRunOptions* options, const char* const* input_names,
               const OrtValue* const* inputs, size_t input_count, const char* const* output_names,
               size_t output_count, OrtValue** outputs) noexcept {
  const auto work = [=] {
    return real().Run(session, options, input_names, inputs, input_count, output_names,
                      output_count, outputs);
  };
  if (!stream_of(session)) return work();
  if (doubles::fails("Run")) return real().CreateStatus(ORT_FAIL, "the double was told to fail");
  for (size_t n = 0; n < input_count; ++n) require_on_device(inputs[n]);
  for (size_t n = 0; n < output_count; ++n) require_on_device(outputs[n]);
  doubles::enqueue(stream_of(session), "stage", [=] {
    if (const OrtStatus* status = work()) doubles::require(false, real().GetErrorMessage(status));
  });
  return nullptr;
}

OrtApi with_cuda() {
  OrtApi api = real();
  api.CreateCUDAProviderOptions = [](OrtCUDAProviderOptionsV2** made) noexcept -> OrtStatus* {
    if (doubles::fails("CreateCUDAProviderOptions")) return real().CreateCUDAProviderOptions(made);
    return *made = new OrtCUDAProviderOptionsV2{}, nullptr;
  };
  api.ReleaseCUDAProviderOptions = [](OrtCUDAProviderOptionsV2* cuda) noexcept { delete cuda; };
  api.UpdateCUDAProviderOptions = [](OrtCUDAProviderOptionsV2*, const char* const*,
                                     const char* const*,
                                     size_t) noexcept -> OrtStatus* { return nullptr; };
  api.UpdateCUDAProviderOptionsWithValue = [](OrtCUDAProviderOptionsV2* cuda, const char*,
                                              void* stream) noexcept -> OrtStatus* {
    return cuda->stream = cudaStream_t(stream), nullptr;
  };
  api.SessionOptionsAppendExecutionProvider_CUDA_V2 =
      [](OrtSessionOptions* options, const OrtCUDAProviderOptionsV2* cuda) noexcept -> OrtStatus* {
    return stream_of(options) = cuda->stream, nullptr;
  };
  api.CreateSession = [](const OrtEnv* env, const char* path, const OrtSessionOptions* options,
                         OrtSession** made) noexcept {
    OrtStatus* status = real().CreateSession(env, path, options, made);
    if (!status) stream_of(*made) = stream_of(options);
    stream_of(options) = nullptr;
    return status;
  };
  api.CreateMemoryInfo = [](const char*, OrtAllocatorType allocator, int, OrtMemType type,
                            OrtMemoryInfo** made) noexcept {
    return real().CreateCpuMemoryInfo(allocator, type, made);
  };
  api.Run = run;
  return api;
}

}  // namespace

extern "C" const OrtApiBase* __wrap_OrtGetApiBase() noexcept {
  static const OrtApi api = with_cuda();
  static const OrtApiBase base{[](uint32_t) noexcept { return &api; },
                               __real_OrtGetApiBase()->GetVersionString};
  return &base;
}
