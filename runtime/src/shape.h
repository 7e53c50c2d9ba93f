// Shapes, and the arithmetic on them.

#pragma once

#include <cstdint>
#include <vector>

#include "error.h"

namespace libfocus {

using Shape = std::vector<int64_t>;

constexpr int64_t divide_up(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

inline std::string show(const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += text(sizes.empty() ? "" : ", ", size);
  return "[" + sizes + "]";
}

inline size_t elements(const Shape& shape) {
  constexpr int64_t kMost = int64_t{1} << 36;
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > kMost)
      throw Failure("A tensor of ", show(shape), " is too large.");
  }
  return count;
}

}  // namespace libfocus
