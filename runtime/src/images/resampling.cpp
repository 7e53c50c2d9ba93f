#include "images/resampling.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <vector>

#include "shape.h"

// ThreadSanitizer cannot start a program that picks its clones at load.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define FOCUS_FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOCUS_FOR_EACH_CPU
#endif

namespace libfocus {
namespace {

constexpr int kWeightBits = 22;
constexpr int64_t kBand = 32;   // rows that are resized side by side
constexpr int64_t kChunk = 32;  // bytes whose sums stay in registers
constexpr int64_t kMostThreads = 8, kWorkPerThread = 2'000'000;

double sinc(double x) { return x == 0 ? 1 : std::sin(x * M_PI) / (x * M_PI); }

double reach_of(Filter filter) {
  constexpr double kReach[] = {0, 3, 1, 2, 0.5, 1};
  return kReach[int(filter)];
}

double weight_at(Filter filter, double offset) {
  if (filter == Filter::kBox) return -0.5 < offset && offset <= 0.5;
  const double x = std::abs(offset);
  if (x >= reach_of(filter)) return 0;
  if (filter == Filter::kLanczos) return sinc(x) * sinc(x / 3);
  if (filter == Filter::kBilinear) return 1 - x;
  if (filter == Filter::kHamming)
    return x == 0 ? 1 : sinc(x) * (0.54f + 0.46f * std::cos(x * M_PI));
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;  // Catmull-Rom
}

// What each output of one axis is made of.
struct Axis {
  struct Taps {
    int64_t first, count, weights;  // `first` counts from `begin`; `weights` is an index
  };
  std::vector<Taps> outputs;
  std::vector<int32_t> weights;
  int64_t begin, end;  // the inputs that are read
  bool only_crops;

  Axis(int64_t inputs, int64_t scaled, int64_t start, int64_t count, Filter filter)
      : begin(start),
        end(start + count),
        only_crops(inputs == scaled && start >= 0 && end <= inputs) {
    if (only_crops) return;
    const double scale = double(inputs) / double(scaled);
    outputs.resize(count);
    const int64_t first = std::max<int64_t>(start, 0), last = std::min(start + count, scaled);
    // Pillow reaches each nearest pixel by adding up steps, which decides the ties.
    double nearest = scale / 2;
    for (int64_t n = 0; filter == Filter::kNearest && n < first; ++n) nearest += scale;
    for (int64_t n = first; n < last; ++n, nearest += scale) {
      outputs[n - start] = filter == Filter::kNearest
                               ? copy_of(std::min(int64_t(nearest), inputs - 1))
                               : blend_at((double(n) + 0.5) * scale, scale, inputs, filter);
    }
    begin = outputs[first - start].first;
    end = outputs[last - 1 - start].first + outputs[last - 1 - start].count;
    for (int64_t n = first; n < last; ++n) outputs[n - start].first -= begin;
  }

  Taps copy_of(int64_t input) {
    weights.push_back(1 << kWeightBits);
    return {input, 1, int64_t(weights.size()) - 1};
  }

  // The filter widens when shrinking, and is cut off at the edges.
  Taps blend_at(double centre, double scale, int64_t inputs, Filter filter) {
    const double widening = std::max(scale, 1.0), reach = reach_of(filter) * widening;
    const int64_t first = std::max<int64_t>(int64_t(centre - reach + 0.5), 0);
    const int64_t last = std::min(int64_t(centre + reach + 0.5), inputs);
    exact_.clear();
    double sum = 0;
    for (int64_t n = first; n < last; ++n)
      sum += exact_.emplace_back(weight_at(filter, (double(n) - centre + 0.5) * (1 / widening)));
    const Taps taps{first, last - first, int64_t(weights.size())};
    for (const double weight : exact_) {
      const double fixed = (sum == 0 ? 0 : weight / sum) * (1 << kWeightBits);
      weights.push_back(int32_t(fixed + std::copysign(0.5, fixed)));
    }
    return taps;
  }

 private:
  std::vector<double> exact_;
};

// Bytes are masked out of whole words, which vectorizes with no shuffles, unless GCC unrolls first.
template <class Word, int kWords>
[[gnu::always_inline]] inline void blend_words(uint8_t* out, const uint8_t* in, size_t stride,
                                               const int32_t* weights, int64_t count) {
  int32_t sums[sizeof(Word)][kWords];
  std::fill_n(&sums[0][0], sizeof sums / sizeof(int32_t), 1 << (kWeightBits - 1));
  for (int64_t tap = 0; tap < count; ++tap, in += stride) {
#pragma GCC unroll 1
    for (int n = 0; n < kWords; ++n) {
      Word word;
      std::memcpy(&word, in + n * sizeof word, sizeof word);
      for (size_t byte = 0; byte < sizeof word; ++byte)
        sums[byte][n] += int32_t(word >> 8 * byte & 255) * weights[tap];
    }
  }
#pragma GCC unroll 1
  for (int n = 0; n < kWords; ++n) {
    Word word = 0;
    for (size_t byte = 0; byte < sizeof word; ++byte)
      word |= Word(std::clamp(sums[byte][n] >> kWeightBits, 0, 255)) << 8 * byte;
    std::memcpy(out + n * sizeof word, &word, sizeof word);
  }
}

// Each output line from `from` to `to` is a weighted sum of input lines of `bytes`.
FOCUS_FOR_EACH_CPU void blend_lines(const Axis& axis, int64_t from, int64_t to, const uint8_t* in,
                                    size_t in_stride, uint8_t* out, int64_t bytes) noexcept {
  for (int64_t line = from; line < to; ++line) {
    const Axis::Taps taps = axis.outputs[line];
    const int32_t* weights = axis.weights.data() + taps.weights;
    const uint8_t* source = in + taps.first * in_stride;
    uint8_t* target = out + line * bytes;
    int64_t n = 0;
    for (; n + kChunk <= bytes; n += kChunk)
      blend_words<uint32_t, kChunk / 4>(target + n, source + n, in_stride, weights, taps.count);
    for (; n < bytes; ++n)
      blend_words<uint8_t, 1>(target + n, source + n, in_stride, weights, taps.count);
  }
}

// Pixel (x, y) of `width` x `height` goes to (y, x).
void transpose(const uint8_t* in, size_t in_stride, uint8_t* out, size_t out_stride, int64_t width,
               int64_t height) {
  for (int64_t top = 0; top < height; top += kBand) {
    const int64_t bottom = std::min(top + kBand, height);
    for (int64_t x = 0; x < width; ++x) {
      const uint8_t* from = in + top * in_stride + x * 3;
      uint8_t* to = out + x * out_stride + top * 3;
      int64_t y = top;
      // Four bytes are one move, where there is a next pixel to read from and to write over.
      const int64_t whole_words = x + 1 < width ? bottom - 1 : top;
#pragma GCC unroll 4
      for (; y < whole_words; ++y, from += in_stride, to += 3) std::memcpy(to, from, 4);
      for (; y < bottom; ++y, from += in_stride, to += 3) std::memcpy(to, from, 3);
    }
  }
}

int64_t cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMostThreads;
}

// Shares `count` items, which take `work` multiplications in all, among threads.
void in_parts(int64_t count, int64_t work, int threads,
              const std::function<void(int64_t, int64_t)>& run) {
  const int64_t parts = std::max<int64_t>(
      std::min({threads ? threads : cores(), kMostThreads, work / kWorkPerThread, count}), 1);
  std::vector<std::future<void>> others;
  for (int64_t n = 1; n < parts; ++n)
    others.push_back(
        std::async(std::launch::async, run, count * n / parts, count * (n + 1) / parts));
  run(0, count / parts);
  for (std::future<void>& other : others) other.get();
}

Image resize_down_columns(const Image& image, const Axis& axis, int threads) {
  if (axis.only_crops) return image;
  const Image result = Image::blank({image.size.width, int64_t(axis.outputs.size())});
  const int64_t bytes = image.size.width * 3;
  in_parts(result.size.height, bytes * axis.weights.size(), threads, [&](int64_t from, int64_t to) {
    blend_lines(axis, from, to, image.data, image.stride, result.writable(0, 0), bytes);
  });
  return result;
}

// A band of rows is turned on its side, so that one vector loop serves both directions.
Image resize_along_rows(const Image& image, const Axis& axis, int threads) {
  if (axis.only_crops) return image;
  const auto [inputs, height] = image.size;
  const int64_t outputs = axis.outputs.size(), work = height * 3 * axis.weights.size();
  const Image result = Image::blank({outputs, height});
  in_parts(divide_up(height, kBand), work, threads,
           [&, inputs = inputs, height = height](int64_t from, int64_t to) {
             const int64_t bytes = std::min(kBand, height) * 3;
             std::vector<uint8_t> turned(inputs * bytes), blended(outputs * bytes);
             for (int64_t top = from * kBand; top < std::min(to * kBand, height); top += kBand) {
               const int64_t rows = std::min(kBand, height - top);
               transpose(image.at(0, top), image.stride, turned.data(), bytes, inputs, rows);
               blend_lines(axis, 0, outputs, turned.data(), bytes, blended.data(), bytes);
               transpose(blended.data(), bytes, result.writable(0, top), result.stride, rows,
                         outputs);
             }
           });
  return result;
}

}  // namespace

Image resize(const Image& image, Size size, const Box& crop, Filter filter, int threads) {
  const Axis x(image.size.width, size.width, crop.left, crop.size.width, filter);
  const Axis y(image.size.height, size.height, crop.top, crop.size.height, filter);
  const Image needed = image.crop({x.begin, y.begin, {x.end - x.begin, y.end - y.begin}});
  // The order of the passes changes the rounding. This is Pillow 13's rule.
  const int64_t lost_width = image.size.width - size.width,
                lost_height = image.size.height - size.height;
  if (lost_height > 0 && lost_height > 2 * lost_width)
    return resize_along_rows(resize_down_columns(needed, y, threads), x, threads);
  return resize_down_columns(resize_along_rows(needed, x, threads), y, threads);
}

}  // namespace libfocus
