#include "pipelines/masking.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace libfocus {

Masking Masking::asked_by(const focus_encode_options& options, const Recipe& recipe) {
  const Masking masking{options.strategy ? options.strategy : recipe.strategy,
                        options.has_ratio ? options.ratio : recipe.ratio};
  const std::string& strategy = masking.strategy;
  if (!(0 <= masking.ratio && masking.ratio <= 1))
    throw BadArgument("The ratio is the share of tokens to hide, from 0 to 1, not ", masking.ratio,
                      ".");
  if (strategy == "none") {
    if (options.has_ratio && options.ratio)
      throw BadArgument("The strategy is none, which hides nothing. Give another as well.");
  } else if (strategy != "dpp" && strategy != "topk" && strategy != "value-mean") {
    throw BadArgument("There is no strategy '", strategy,
                      "'. Choose from dpp, topk, value-mean, none.");
  } else if ((strategy == "value-mean") != recipe.averages_values()) {
    throw BadArgument("This folder was exported for ", recipe.strategy,
                      ", and value-mean is fixed at export. Export again with --strategy ",
                      strategy, ".");
  }
  return masking;
}

// The ratio counts as it is written, so it is multiplied in decimal: in binary, 0.9 of 1000
// keeps 99.
int64_t Masking::count(int64_t tokens) const {
  if (strategy == "none") return tokens;
  char digits[400];  // the least double has 324 decimals
  const char* digit =
      std::to_chars(digits, std::end(digits), std::abs(ratio), std::chars_format::fixed).ptr;
  int64_t hidden = 0;
  bool has_fraction = false;
  for (--digit; digit > digits + 1; --digit) {
    const int64_t product = (*digit - '0') * tokens + hidden;
    has_fraction |= product % 10 != 0;
    hidden = product / 10;
  }
  hidden += (digits[0] - '0') * tokens + (has_fraction && strategy != "value-mean");
  return std::max<int64_t>(tokens - hidden, 1);
}

std::vector<uint8_t> keep_from_slots(const Ids& slots, int64_t tiles, int64_t tokens) {
  std::vector<uint8_t> keep(tiles * tokens);
  for (size_t n = 0; n < slots.size(); ++n) {
    if (slots[n] < -1 || slots[n] >= tokens)
      throw Mismatch("A selection names token ", slots[n], " of ", tokens, ".");
    if (slots[n] >= 0) keep[n / (slots.size() / tiles) * tokens + slots[n]] = true;
  }
  return keep;
}

}  // namespace libfocus
