// Standard TensorRT, 10.3 to 11: its engines, and its builder.

#pragma once

#include "backends/backend.h"

namespace libfocus {

Backend load_tensorrt(const Folder& folder);

// The library and GPU at hand, with no stages.
Build tensorrt_build_here();

// The least, the usual and the largest shapes of a graph's inputs.
using Profile = std::array<std::vector<Port>, 3>;

struct BuildSettings {
  bool exact_fp32;
  size_t memory_limit;  // 0 for TensorRT's own
};

void build_tensorrt_engine(const fs::path& graph, const Profile& profile,
                           const BuildSettings& settings,
                           const std::function<void(std::string_view plan)>& save);

}  // namespace libfocus
