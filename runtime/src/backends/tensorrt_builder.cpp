#include <NvOnnxParser.h>

#include "backends/tensorrt.h"
#include "backends/tensorrt_common.h"

namespace libfocus {
namespace {

using Log = TensorRtLog;

// Precision is written in the graph. TensorRT 10 needs a flag to respect that.
#if NV_TENSORRT_MAJOR < 11
constexpr uint32_t kNetworkFlags = 1u
                                   << int(nvinfer1::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
#else
constexpr uint32_t kNetworkFlags = 0;
#endif

template <class T>
std::unique_ptr<T> made(T* object) {
  return std::unique_ptr<T>(Log::check(object, "start its builder"));
}

// The second pool is all that the builder takes to time kernels; on a Jetson, host memory too.
// TensorRT ignores a size that it does not accept, so each is read back.
void limit_memory(nvinfer1::IBuilderConfig& config, size_t limit) {
  using nvinfer1::MemoryPoolType;
  size_t power_of_two = 1;
  while (power_of_two <= limit / 2) power_of_two *= 2;
  for (const MemoryPoolType pool : {MemoryPoolType::kWORKSPACE, MemoryPoolType::kTACTIC_DRAM}) {
    for (const size_t size : {limit, power_of_two})
      if (config.getMemoryPoolLimit(pool) > limit) config.setMemoryPoolLimit(pool, size);
    Log::check(config.getMemoryPoolLimit(pool) <= limit, "keep to ", limit, " bytes");
  }
}

}  // namespace

void build_tensorrt_engine(const fs::path& graph, const Profile& limits,
                           const BuildSettings& settings,
                           const std::function<void(std::string_view)>& save) {
  const auto builder = made(nvinfer1::createInferBuilder(Log::get()));
  const auto network = made(builder->createNetworkV2(kNetworkFlags));
  const auto parser = made(nvonnxparser::createParser(*network, Log::get()));
  // From a file, or external weights are not found.
  Log::check(parser->parseFromFile(graph.c_str(), int(Log::Severity::kERROR)), "parse ", graph);

  const auto config = made(builder->createBuilderConfig());
  if (settings.exact_fp32) config->clearFlag(nvinfer1::BuilderFlag::kTF32);
  if (settings.memory_limit) limit_memory(*config, settings.memory_limit);

  using nvinfer1::OptProfileSelector;
  constexpr OptProfileSelector kSelectors[] = {OptProfileSelector::kMIN, OptProfileSelector::kOPT,
                                               OptProfileSelector::kMAX};
  auto* profile =
      Log::check(builder->createOptimizationProfile(), "make a profile");  // the builder's
  for (size_t n = 0; n < limits.size(); ++n)
    for (const Port& input : limits[n])
      Log::check(profile->setDimensions(input.name.c_str(), kSelectors[n], dims_of(input.shape)),
                 "take `", input.name, "` as ", show(input.shape));
  Log::check(config->addOptimizationProfile(profile) >= 0, "use the profile");

  const std::unique_ptr<nvinfer1::IHostMemory> plan(
      Log::check(builder->buildSerializedNetwork(*network, *config), "build ", graph,
                 ". If memory ran out, raise the limit, or export with a smaller --max-batch or "
                 "--max-pixels"));
  save({static_cast<const char*>(plan->data()), plan->size()});
}

}  // namespace libfocus
