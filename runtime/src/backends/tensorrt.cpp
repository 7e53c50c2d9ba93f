#include "backends/tensorrt.h"

#include <mutex>

#include "backends/cuda.h"
#include "backends/tensorrt_common.h"

namespace libfocus {
namespace {

using Log = TensorRtLog;
using nvinfer1::DataType;

constexpr DataType kTypes[] = {DataType::kFLOAT, DataType::kINT32, DataType::kINT64,
                               DataType::kUINT8, DataType::kBOOL};

class ExecutionContext : public Runner {
 public:
  ExecutionContext(nvinfer1::ICudaEngine& engine, std::mutex& lifetime)
      : engine_(engine), lifetime_(lifetime) {
    // A context's graphs never overlap, so they share their scratch memory.
    constexpr auto kOurs = nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED;
    const std::lock_guard turn(lifetime_);
    context_ = Log::check(engine.createExecutionContext(kOurs), "create a context");
  }
  ~ExecutionContext() override {
    const std::lock_guard turn(lifetime_);
    delete context_;
  }

  void bind(const Tensors& inputs, const Tensors& outputs, const Scratch& scratch) override {
    for (const Tensor& input : inputs) {
      Log::check(context_->setInputShape(input.name.c_str(), dims_of(input.shape)), "take `",
                 input.name, "` as ", show(input.shape));
      set_address(input);
    }
    for (const Tensor& output : outputs) {
      const nvinfer1::Dims dims = context_->getTensorShape(output.name.c_str());
      Shape found(dims.d, dims.d + std::max(dims.nbDims, 0));
      // After a loop, a size may be unknown until the run. The probe vouches for those.
      for (size_t axis = 0; axis < std::min(found.size(), output.shape.size()); ++axis)
        if (found[axis] < 0) found[axis] = output.shape[axis];
      output.require_shape(found);
      set_address(output);
    }
    const size_t bytes = context_->updateDeviceMemorySizeForShapes();
    context_->setDeviceMemoryV2(scratch(bytes), int64_t(bytes));
  }

  void run(void* stream) override { Log::check(context_->enqueueV3(cudaStream_t(stream)), "run"); }

 private:
  void set_address(const Tensor& tensor) {
    const char* name = tensor.name.c_str();
    Log::check(engine_.getTensorDataType(name) == kTypes[int(tensor.type())] &&
                   context_->setTensorAddress(name, tensor.data),
               "bind `", name, "`");
  }

  nvinfer1::ICudaEngine& engine_;
  std::mutex& lifetime_;
  nvinfer1::IExecutionContext* context_;
};

class Engine : public Graph {
 public:
  Engine(std::shared_ptr<nvinfer1::IRuntime> runtime, const fs::path& path,
         const std::string& remedy)
      : runtime_(std::move(runtime)) {
    const MappedFile plan(path);
    engine_.reset(Log::check(runtime_->deserializeCudaEngine(plan.data, plan.size), "load ", path,
                             ". ", remedy));
  }
  std::unique_ptr<Runner> runner() override {
    return std::make_unique<ExecutionContext>(*engine_, lifetime_);
  }

 private:
  std::shared_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::mutex lifetime_;  // contexts are made and destroyed one at a time
};

std::string describe(const Build& build) {
  return text(build.library == "tensorrt" ? "TensorRT " : "TensorRT-RTX ", build.version, " for ",
              build.gpu.value_or("RTX GPUs from SM 8.0"));
}

// Python's bindings leave the fourth number out of some releases' versions.
bool same_version(const std::string& recorded, const std::string& ours) {
  return recorded == ours || recorded == ours.substr(0, ours.rfind('.'));
}

}  // namespace

Build tensorrt_build_here() {
  return {"tensorrt",
          text(getInferLibMajorVersion(), ".", getInferLibMinorVersion(), ".",
               getInferLibPatchVersion(), ".", getInferLibBuildVersion()),
          find_gpu().name,
          {}};
}

Backend load_tensorrt(const Folder& folder) {
  const Manifest& manifest = folder.manifest;
  const Build here = tensorrt_build_here();
  const std::string remedy = text("Run `focus-build` on ", folder.path);
  if (manifest.builds.empty())
    throw Unavailable("The folder has no TensorRT engines. ", remedy, ".");
  const auto build =
      std::find_if(manifest.builds.begin(), manifest.builds.end(), [&](const Build& each) {
        return each.library == here.library && each.gpu == here.gpu &&
               same_version(each.version, here.version);
      });
  if (build == manifest.builds.end()) {
    std::string built;
    for (const Build& each : manifest.builds)
      built += text(built.empty() ? "" : "; ", describe(each));
    throw BadFile("The engines were built by ", built, ". This machine needs ", describe(here),
                  ". ", remedy, ".");
  }

  const std::string precision = manifest.precision_as_written();
  const bool captures =
      manifest.encoder && !manifest.encoder->any_size;  // the others' graphs have loops
  Backend backend{text("TensorRT ", here.version, ", ", *here.gpu, ", ", precision),
                  precision,
                  find_gpu().index,
                  captures,
                  {}};
  const std::shared_ptr<nvinfer1::IRuntime> runtime(
      Log::check(nvinfer1::createInferRuntime(Log::get()), "start"));
  auto stage = build->stages.begin();
  for (const std::string& graph : manifest.graphs())
    backend.graphs[graph] = std::make_shared<Engine>(runtime, folder.path / *stage++, remedy);
  return backend;
}

}  // namespace libfocus
