// Launches dpp.cu, which the Python runtime compiles too. That file explains the algorithm.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <type_traits>

#include "../../focus_runtime/cuda/dpp.cu"
#include "backends/selection.h"
#include "shape.h"

namespace libfocus {
namespace {

constexpr int kMostPanelTokens = 2048, kMostStreamingBlocks = 1024;

// Lays the kernels' arrays out from `data.scratch`, and gives the bytes that they take.
size_t arrange(const SelectionSizes& sizes, const SelectionData& data, Selection& s) {
  s.importance = data.importance, s.features = data.features, s.slots = data.slots;
  s.tokens = int(sizes.tokens), s.width = int(sizes.width), s.count = int(sizes.count);
  s.slot_count = s.count + sizes.has_cls;
  s.padded_tokens = int(round_up(s.tokens, kBlockSide));
  s.padded_width = int(round_up(s.width, kSlab));
  s.panel = s.padded_tokens <= 1024 ? 32 : s.padded_tokens <= kMostPanelTokens ? 16 : 0;

  size_t used = 0;
  const auto place = [&](auto*& array, int64_t rows, int64_t columns) {
    array = reinterpret_cast<std::decay_t<decltype(array)>>(uintptr_t(data.scratch) + used);
    used += round_up(elements({sizes.tiles, rows, columns}) * sizeof *array, 256);
  };
  // Room for panels is kept beyond their limit, so that the largest image's scratch suits all.
  const int in_panels = std::min(s.padded_tokens, kMostPanelTokens);
  place(s.unit, s.padded_tokens, s.padded_width);
  place(s.residuals, s.padded_tokens, 1);
  place(s.picked, 1, 1);
  place(s.similarity, in_panels, in_panels);
  place(s.factor, in_panels, 32);
  place(s.bests, s.padded_tokens, 1);
  return used;
}

}  // namespace

size_t selection_scratch_bytes(const SelectionSizes& sizes) {
  Selection selection;
  return arrange(sizes, {}, selection);
}

int launch_selection(const SelectionSizes& sizes, const SelectionData& data, void* stream) {
  Selection s;
  arrange(sizes, data, s);
  cudaError_t status = cudaSuccess;
  const auto enqueue = [&](void (*kernel)(Selection, int), int blocks, int threads, int step) {
    void* arguments[] = {&s, &step};
    if (status == cudaSuccess)
      status = cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                                dim3(blocks, unsigned(sizes.tiles)), dim3(threads), arguments, 0,
                                cudaStream_t(stream));
  };
  const int steps = std::min(s.count, s.width);  // the similarity's rank: then all are spent
  enqueue(prepare, s.padded_tokens / kWarps, kThreads, 0);
  if (s.panel) {
    const int side = s.padded_tokens / kBlockSide;
    for (int step = 0; step < steps; step += s.panel) {
      enqueue(multiply, side * (side + 1) / 2, kThreads, step);
      enqueue(s.panel == 32 ? pick_panel_32 : pick_panel_16, 1, s.padded_tokens * s.panel / 32,
              step);
    }
  } else {
    for (int step = 0; step <= steps; ++step)  // each launch records the winner of the one before
      enqueue(pick_streaming, std::min(s.padded_tokens / kWarps, kMostStreamingBlocks), kThreads,
              step);
  }
  enqueue(finish, int(divide_up(s.tokens, kThreads)), kThreads, 0);
  return status;
}

}  // namespace libfocus
