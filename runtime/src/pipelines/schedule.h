// Which masks each block holds, and how many of them each step commits.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace libfocus {

struct Block {
  std::vector<int32_t> positions;
  int32_t steps = 0;

  int32_t count_at(int32_t step) const {
    const auto masks = int32_t(positions.size());
    return masks / steps + (step < masks % steps);
  }
};

// Blocks are runs of `length` positions from the first mask, and share the steps equally. Each
// takes at least one step, and at most one for each of its masks.
inline std::vector<Block> plan_blocks(const std::vector<int32_t>& masks, int32_t steps,
                                      int32_t length) {
  constexpr int32_t kUsualSteps = 64;
  std::vector<Block> blocks;
  for (size_t n = 0; n < masks.size(); ++n) {
    if (n == 0 || (masks[n] - masks[0]) / length != (masks[n - 1] - masks[0]) / length)
      blocks.emplace_back();
    blocks.back().positions.push_back(masks[n]);
  }
  const auto most = int32_t(masks.size());
  int32_t left = std::clamp(steps ? steps : std::max(kUsualSteps, (most + 1) / 2),
                            int32_t(blocks.size()), most);
  while (left)  // deal them out in rounds, left to right
    for (Block& block : blocks)
      if (left && block.steps < int32_t(block.positions.size())) ++block.steps, --left;
  return blocks;
}

}  // namespace libfocus
