// DPP selection's arguments, and its form for a GPU. A CPU runs the folder's `selection.onnx`.

#pragma once

#include <cstddef>
#include <cstdint>

namespace libfocus {

// Features are `[tiles, tokens, width]`, and slots `[tiles, count + has_cls]`.
struct SelectionSizes {
  int64_t tiles, tokens, width, count;
  bool has_cls;
};

struct SelectionData {
  float *importance, *features;
  int32_t* slots;
  void* scratch;
};

size_t selection_scratch_bytes(const SelectionSizes& sizes);
// Gives a cudaError_t.
int launch_selection(const SelectionSizes& sizes, const SelectionData& data, void* stream);

}  // namespace libfocus
