// A double of the TensorRT calls that the library makes. It checks their order and arguments; only
// a build against NVIDIA's own headers checks their signatures.
//
// A plan is a text of the graph's path and the builder's settings, and runs on ONNX Runtime.

#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#define NV_TENSORRT_MAJOR 10
#define NV_TENSORRT_MINOR 3

inline int32_t getInferLibMajorVersion() { return NV_TENSORRT_MAJOR; }
inline int32_t getInferLibMinorVersion() { return NV_TENSORRT_MINOR; }
inline int32_t getInferLibPatchVersion() { return 0; }
inline int32_t getInferLibBuildVersion() { return 26; }

namespace nvinfer1 {

enum class DataType { kFLOAT, kINT32, kINT64, kUINT8, kBOOL };
enum class ExecutionContextAllocationStrategy { kUSER_MANAGED };
enum class NetworkDefinitionCreationFlag { kSTRONGLY_TYPED = 1 };
enum class BuilderFlag { kTF32 };
enum class MemoryPoolType { kWORKSPACE, kTACTIC_DRAM };
enum class OptProfileSelector { kMIN, kOPT, kMAX };

struct Dims {
  int32_t nbDims;
  int64_t d[8];
};

struct ILogger {
  enum class Severity { kINTERNAL_ERROR, kERROR };
  virtual void log(Severity severity, const char* message) noexcept = 0;
  virtual ~ILogger() = default;
};

using Sizes = std::vector<int64_t>;
struct Stage;

struct IOptimizationProfile {
  bool setDimensions(const char* name, OptProfileSelector selector, const Dims& dims);
  std::map<std::string, std::array<Sizes, 3>> shapes;
};

struct IExecutionContext {
  bool setInputShape(const char* name, const Dims& dims);
  Dims getTensorShape(const char* name) const;
  bool setTensorAddress(const char* name, void* address);
  size_t updateDeviceMemorySizeForShapes();
  void setDeviceMemoryV2(void* address, int64_t bytes);
  bool enqueueV3(cudaStream_t stream);
  void run();

  Stage& stage;
  std::map<std::string, Sizes> shapes{};
  std::map<std::string, void*> addresses{};
  void* scratch = nullptr;
  int64_t scratch_needed = 0, changes = 0;
  bool is_warm = false;
};

struct ICudaEngine {
  IExecutionContext* createExecutionContext(ExecutionContextAllocationStrategy);
  DataType getTensorDataType(const char* name) const;
  std::shared_ptr<Stage> stage;
};

struct IRuntime {
  ICudaEngine* deserializeCudaEngine(const void* plan, size_t bytes);
};

struct INetworkDefinition {
  uint32_t flags;
  std::string graph;
};

struct IBuilderConfig {
  void clearFlag(BuilderFlag) { tf32 = false; }
  size_t getMemoryPoolLimit(MemoryPoolType pool) const { return limits[int(pool)]; }
  // One pool is as choosy as DLA's are documented to be.
  void setMemoryPoolLimit(MemoryPoolType pool, size_t bytes) {
    if (pool == MemoryPoolType::kWORKSPACE || !(bytes & (bytes - 1))) limits[int(pool)] = bytes;
  }
  int32_t addOptimizationProfile(const IOptimizationProfile* given) { return profile = given, 0; }

  bool tf32 = true;
  size_t limits[2] = {size_t{8} << 30, size_t{6} << 30};
  const IOptimizationProfile* profile = nullptr;
};

using IHostMemory = std::string;

struct IBuilder {
  INetworkDefinition* createNetworkV2(uint32_t flags) { return new INetworkDefinition{flags, {}}; }
  IBuilderConfig* createBuilderConfig() { return new IBuilderConfig; }
  IOptimizationProfile* createOptimizationProfile() { return &profile; }
  IHostMemory* buildSerializedNetwork(INetworkDefinition& network, IBuilderConfig& config);
  IOptimizationProfile profile;
};

IRuntime* createInferRuntime(ILogger& logger);
IBuilder* createInferBuilder(ILogger& logger);

}  // namespace nvinfer1
