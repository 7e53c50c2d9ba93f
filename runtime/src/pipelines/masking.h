// What one call asks of the method, and the checks on it. docs/method.md has the strategies.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

struct Masking {
  std::string strategy;
  double ratio;

  // What the probe runs. A call can ask a `none` folder for DPP.
  static Masking checked_by(const Recipe& recipe) {
    return {recipe.strategy == "none" ? "dpp" : recipe.strategy, recipe.ratio};
  }
  // A call's options over the recipe's. Those that would have no effect are refused.
  static Masking asked_by(const focus_encode_options& options, const Recipe& recipe);

  int64_t count(int64_t tokens) const;  // how many to select
};

// Slots to a mask, for tiles of `tokens`.
std::vector<uint8_t> keep_from_slots(const Ids& slots, int64_t tiles, int64_t tokens);

}  // namespace libfocus
