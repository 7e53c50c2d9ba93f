// How close a result is to the source model's, and how close each precision has to be.

#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

namespace libfocus {

inline bool all_finite(const std::vector<float>& values) {
  return std::all_of(values.begin(), values.end(),
                     [](float value) { return std::isfinite(value); });
}

// Both figures are NaN for a result that is not finite.
struct Distance {
  Distance(const std::vector<float>& actual, const std::vector<float>& expected) {
    double apart = 0, ours = 0, theirs = 0, shared = 0;
    for (size_t n = 0; n < actual.size(); ++n) {
      const double a = actual[n], b = expected.at(n);
      apart += (a - b) * (a - b), ours += a * a, theirs += b * b, shared += a * b;
    }
    relative_error = std::sqrt(apart / theirs);
    cosine = shared / std::sqrt(ours * theirs);
  }
  double relative_error, cosine;
};

struct Bounds {
  double relative_error, cosine;
};
constexpr Bounds kFull{1e-4, 0.999}, kHalf{0.05, 0.999}, kInt8{0.15, 0.99};

// A decoder's: more where the source model magnifies rounding by `gain`. docs/decoders.md gives the
// reasons.
inline double most_error(const std::string& precision, double gain) {
  const double rounding = precision == "fp32" ? 4e-6 : precision == "fp16" ? 2e-3 : 1.6e-2;
  return std::max((precision == "fp32" ? kFull : kHalf).relative_error,
                  std::min(gain * rounding, 0.5));
}

}  // namespace libfocus
