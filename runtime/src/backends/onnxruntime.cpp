#include "backends/onnxruntime.h"

#include <onnxruntime_cxx_api.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstdlib>

#include "backends/cuda.h"

namespace libfocus {
namespace {

// ONNX Runtime reads this as it starts. It is set at load, before the host has threads that
// might be reading the environment.
[[maybe_unused]] const int kTelemetryOff = setenv("ORT_DISABLE_TELEMETRY", "1", 0);

constexpr ONNXTensorElementDataType kTypes[] = {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL};

std::string library() { return text("ONNX Runtime ", OrtGetApiBase()->GetVersionString()); }

Ort::Env environment() {
  if (!OrtGetApiBase()->GetApi(ORT_API_VERSION))
    throw Unavailable("libfocus was built against a newer release than ", library(), ".");
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "libfocus");  // errors reach the caller by themselves
  env.DisableTelemetryEvents();
  return env;
}

struct Session : Graph {
  explicit Session(int threads) {
    options.SetIntraOpNumThreads(threads);
    // Sessions take turns, and threads that spin after a run would slow the next session down.
    options.AddConfigEntry("session.force_spinning_stop", "1");
  }
  void open(const fs::path& path) { session = Ort::Session(env, path.c_str(), options); }
  std::unique_ptr<Runner> runner() override;

  Ort::Env env = environment();  // first, as nothing else works without it
  Ort::SessionOptions options;
  Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  std::shared_ptr<SharedStream> stream;  // on a GPU
  Ort::Session session{nullptr};
};

// Not an IoBinding, which copies an input that a CPU node reads once, when it is bound.
class SessionRunner : public Runner {
 public:
  explicit SessionRunner(Session& graph) : graph_(graph) {
    if (graph.stream) options_.AddConfigEntry("disable_synchronize_execution_providers", "1");
  }

  void bind(const Tensors& inputs, const Tensors& outputs, const Scratch&) override {
    inputs_.bind(inputs, graph_.memory);
    outputs_.bind(outputs, graph_.memory);
  }

  void run(void* stream) override {
    const auto work = [&] {
      graph_.session.Run(options_, inputs_.names.data(), inputs_.values.data(),
                         inputs_.names.size(), outputs_.names.data(), outputs_.values.data(),
                         outputs_.names.size());
    };
    graph_.stream ? graph_.stream->run_as_part_of(stream, work) : work();
  }

 private:
  struct Values {
    void bind(const Tensors& given, const Ort::MemoryInfo& memory) {
      tensors = given;
      names.clear();
      values.clear();
      for (const Tensor& tensor : tensors) {
        names.push_back(tensor.name.c_str());
        values.push_back(Ort::Value::CreateTensor(memory, tensor.data, tensor.bytes(),
                                                  tensor.shape.data(), tensor.shape.size(),
                                                  kTypes[int(tensor.type())]));
      }
    }
    Tensors tensors;
    std::vector<const char*> names;
    std::vector<Ort::Value> values;
  };

  Session& graph_;
  Ort::RunOptions options_;
  Values inputs_, outputs_;
};

std::unique_ptr<Runner> Session::runner() { return std::make_unique<SessionRunner>(*this); }

// No CUDA graphs: ONNX Runtime's do not allow a session to be run from several threads.
void use_cuda(Session& graph, const Gpu& gpu, bool exact) try {
  const OrtApi& api = Ort::GetApi();
  OrtCUDAProviderOptionsV2* cuda;
  Ort::ThrowOnError(api.CreateCUDAProviderOptions(&cuda));
  const Owned owner(cuda, api.ReleaseCUDAProviderOptions);
  const std::string index = std::to_string(gpu.index);
  const char *keys[] = {"device_id", "use_tf32"}, *values[] = {index.c_str(), exact ? "0" : "1"};
  Ort::ThrowOnError(api.UpdateCUDAProviderOptions(cuda, keys, values, 2));
  Ort::ThrowOnError(
      api.UpdateCUDAProviderOptionsWithValue(cuda, "user_compute_stream", graph.stream->get()));
  graph.options.AppendExecutionProvider_CUDA_V2(*cuda);
  graph.memory = Ort::MemoryInfo("Cuda", OrtDeviceAllocator, gpu.index, OrtMemTypeDefault);
} catch (const Ort::Exception& error) {
  throw Unavailable(
      library(), " cannot start its CUDA provider: ", error.what(),
      " Link libfocus to its GPU build, and install the CUDA and cuDNN that it needs.");
}

}  // namespace

std::shared_ptr<Graph> open_onnxruntime_graph(const Folder& folder, const std::string& name,
                                              int threads) {
  const auto graph = std::make_shared<Session>(threads);
  if (name == kDecoder) {
    // Weights are used where they are mapped. Folding would copy them all, widened, into memory.
    graph->options.AddConfigEntry("optimization.disable_specified_optimizers", "ConstantFolding");
    if (folder.manifest.integers
            .empty())  // those are small, and their fast kernels need a packed copy
      graph->options.AddConfigEntry("session.disable_prepacking", "1");
    graph->options.DisableMemPattern();  // it would keep a second arena for each shape
  } else {  // without VNNI, an x86 CPU's fastest product of two int8 tensors saturates
    graph->options.AddConfigEntry("session.x64quantprecision", "1");
  }
  graph->open(folder.path / name);
  return graph;
}

Backend load_onnxruntime_cpu(const Folder& folder, int threads) {
  const std::string precision = folder.manifest.precision_as_written();
  if (precision == "bf16")
    throw Unavailable("ONNX Runtime has no bf16 on a CPU. Export in fp16 or fp32.");
  utsname machine;
  uname(&machine);
  Backend backend{
      text(library(), ", ", machine.machine, " CPU, ", precision), precision, {}, false, {}};
  std::vector<std::string> names = folder.manifest.graphs();
  if (folder.manifest.encoder) names.push_back(kSelection);
  for (const std::string& name : names)
    backend.graphs[name] = open_onnxruntime_graph(folder, name, threads);
  return backend;
}

Backend load_onnxruntime_cuda(const Folder& folder, int threads) {
  const Gpu gpu = find_gpu();
  const std::string precision = folder.manifest.precision_as_written();
  Backend backend{
      text(library(), ", ", gpu.name, ", ", precision), precision, gpu.index, false, {}};
  const std::shared_ptr<SharedStream> stream = open_shared_stream();
  for (const std::string& name : folder.manifest.graphs()) {
    const auto graph = std::make_shared<Session>(threads);
    graph->stream = stream;
    use_cuda(*graph, gpu, folder.manifest.needs_exact_fp32());
    graph->open(folder.path / name);
    backend.graphs[name] = graph;
  }
  return backend;
}

}  // namespace libfocus
