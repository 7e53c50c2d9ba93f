#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <sstream>

#include "NvInfer.h"
#include "doubles.h"

using doubles::require;

namespace nvinfer1 {
namespace {

ILogger* logger;

bool fails(const char* call) {
  if (!doubles::fails(call)) return false;
  logger->log(ILogger::Severity::kERROR, "the double was told to fail");
  return true;
}

int64_t elements(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// For tests of the probe, and of the check for overflow.
void corrupt(const std::string& name, float* values, size_t count) {
  if (doubles::setting("scale") == name)
    for (size_t n = 0; n < count; ++n) values[n] *= 1.1f;
  if (doubles::setting("overflow") == name) values[0] = INFINITY;
}

}  // namespace

struct Stage {
  struct Port {
    Sizes shape;
    ONNXTensorElementDataType type;
  };

  explicit Stage(const std::string& path) {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    session = Ort::Session(env, path.c_str(), options);
    const auto port_of = [](const Ort::TypeInfo& info) {
      return Port{info.GetTensorTypeAndShapeInfo().GetShape(),
                  info.GetTensorTypeAndShapeInfo().GetElementType()};
    };
    for (const std::string& name : session.GetInputNames())
      inputs.emplace(name, port_of(session.GetInputTypeInfo(inputs.size())));
    for (const std::string& name : session.GetOutputNames())
      outputs.emplace(name, port_of(session.GetOutputTypeInfo(outputs.size())));
  }

  Ort::Env env{ORT_LOGGING_LEVEL_ERROR};
  Ort::Session session{nullptr};
  std::map<std::string, Port> inputs, outputs;
  IOptimizationProfile profile;
};

IRuntime* createInferRuntime(ILogger& given) { return logger = &given, new IRuntime; }
IBuilder* createInferBuilder(ILogger& given) { return logger = &given, new IBuilder; }

bool IOptimizationProfile::setDimensions(const char* name, OptProfileSelector selector,
                                         const Dims& dims) {
  shapes[name][int(selector)].assign(dims.d, dims.d + dims.nbDims);
  return true;
}

// Lines: the graph; flags, TF32 and the two limits; then each input's name and three shapes.
IHostMemory* IBuilder::buildSerializedNetwork(INetworkDefinition& network, IBuilderConfig& config) {
  if (fails(__func__)) return nullptr;
  std::ostringstream plan;
  plan << network.graph << '\n'
       << network.flags << ' ' << config.tf32 << ' ' << config.limits[0] << ' ' << config.limits[1];
  for (const auto& [name, shapes] : config.profile->shapes) {
    plan << '\n' << name;
    for (const Sizes& shape : shapes)
      for (const int64_t size : shape) plan << ' ' << size;
  }
  return new IHostMemory(plan.str());
}

ICudaEngine* IRuntime::deserializeCudaEngine(const void* data, size_t bytes) {
  if (fails(__func__)) return nullptr;
  std::istringstream plan(std::string(static_cast<const char*>(data), bytes));
  std::string line;
  std::getline(plan, line);
  const auto stage = std::make_shared<Stage>(line);
  std::getline(plan, line);
  for (std::string name; plan >> name;) {
    for (Sizes& shape : stage->profile.shapes[name]) {
      shape.resize(stage->inputs.at(name).shape.size());
      for (int64_t& size : shape) plan >> size;
    }
  }
  return new ICudaEngine{stage};
}

IExecutionContext* ICudaEngine::createExecutionContext(ExecutionContextAllocationStrategy) {
  return fails(__func__) ? nullptr : new IExecutionContext{*stage};
}

DataType ICudaEngine::getTensorDataType(const char* name) const {
  const std::map<ONNXTensorElementDataType, DataType> types{
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, DataType::kFLOAT},
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, DataType::kINT32},
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, DataType::kUINT8},
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, DataType::kBOOL}};
  return types.at((stage->inputs.count(name) ? stage->inputs : stage->outputs).at(name).type);
}

bool IExecutionContext::setInputShape(const char* name, const Dims& dims) {
  const auto& [least, usual, most] = stage.profile.shapes.at(name);
  const Sizes& shape = shapes[name] = Sizes(dims.d, dims.d + dims.nbDims);
  is_warm = false, ++changes;
  return !fails(__func__) &&
         std::equal(shape.begin(), shape.end(), least.begin(), least.end(), std::greater_equal()) &&
         std::equal(shape.begin(), shape.end(), most.begin(), std::less_equal());
}

Dims IExecutionContext::getTensorShape(const char* name) const {
  const Sizes& shape = stage.outputs.at(name).shape;
  Dims dims{int32_t(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), dims.d);
  return dims;
}

bool IExecutionContext::setTensorAddress(const char* name, void* address) {
  require(uintptr_t(address) % 256 == 0, "an address is not aligned");
  addresses[name] = address, ++changes;
  return true;
}

size_t IExecutionContext::updateDeviceMemorySizeForShapes() {
  require(shapes.size() == stage.inputs.size(), "an input has no shape");
  scratch = nullptr, scratch_needed = 0;
  for (const auto& [name, shape] : shapes) scratch_needed += elements(shape);
  return scratch_needed;
}

void IExecutionContext::setDeviceMemoryV2(void* address, int64_t bytes) {
  require(bytes >= scratch_needed, "too little scratch memory");
  scratch = address, ++changes;
}

bool IExecutionContext::enqueueV3(cudaStream_t stream) {
  if (fails(__func__) || doubles::is_spoilt(stream)) return false;
  require(addresses.size() == stage.inputs.size() + stage.outputs.size(),
          "a tensor has no address");
  require(is_warm || !doubles::is_capturing(stream), "captured before a plain run");
  require(!stage.inputs.count("grid") || !doubles::is_capturing(stream),
          "a loop cannot be captured");
  is_warm = true;
  doubles::enqueue(stream, "stage", [this, then = changes] {
    require(then == changes, "the context changed under its work or its graph");
    run();
  });
  return true;
}

void IExecutionContext::run() {
  doubles::require_on_device(scratch, scratch_needed);
  std::memset(scratch, 0xff, scratch_needed);
  const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  std::vector<const char*> input_names, output_names;
  std::vector<Ort::Value> feeds;
  for (const auto& [name, port] : stage.inputs) {
    const Sizes& shape = shapes.at(name);
    const bool is_wide = port.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ||
                         port.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
    const size_t bytes = elements(shape) * (is_wide ? 4 : 1);
    doubles::require_on_device(addresses.at(name), bytes);
    input_names.push_back(name.c_str());
    feeds.push_back(Ort::Value::CreateTensor(memory, addresses.at(name), bytes, shape.data(),
                                             shape.size(), port.type));
  }
  for (const auto& [name, port] : stage.outputs) output_names.push_back(name.c_str());
  const std::vector<Ort::Value> results =
      stage.session.Run(Ort::RunOptions(), input_names.data(), feeds.data(), feeds.size(),
                        output_names.data(), output_names.size());
  for (size_t n = 0; n < results.size(); ++n) {
    void* target = addresses.at(output_names[n]);
    const size_t bytes = results[n].GetTensorSizeInBytes();
    doubles::require_on_device(target, bytes);
    std::memcpy(target, results[n].GetTensorRawData(), bytes);
    corrupt(output_names[n], static_cast<float*>(target), bytes / sizeof(float));
  }
}

}  // namespace nvinfer1
