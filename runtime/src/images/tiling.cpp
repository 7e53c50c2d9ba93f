#include "images/tiling.h"

#include <cstring>

namespace libfocus {
namespace {

const Preprocessing& preprocessing_of(const Manifest& manifest) {
  if (manifest.encoder) return manifest.encoder->preprocessing;
  if (!manifest.decoder->image_tokenizer)
    throw BadArgument(
        "This folder has no image tokenizer. Export with `focus-export mmada` or `lumina`.");
  return manifest.decoder->image_tokenizer->preprocessing;
}

uint8_t* append(const Image& image, bool is_bgr, uint8_t* out) {
  const size_t bytes = image.size.width * 3;
  for (int64_t y = 0; y < image.size.height; ++y, out += bytes) {
    std::memcpy(out, image.at(0, y), bytes);
    for (size_t n = 0; is_bgr && n < bytes; n += 3) std::swap(out[n], out[n + 2]);
  }
  return out;
}

}  // namespace

Tiling::Tiling(const Manifest& manifest, Size frame)
    : preprocessing_(preprocessing_of(manifest)),
      plan_(preprocessing_.plan(frame)),
      side_(manifest.encoder ? manifest.encoder->square_size() : 1) {
  const auto [width, height] = plan_.size;
  const int64_t unit = manifest.encoder ? side_ : manifest.decoder->image_tokenizer->stride;
  if (width % unit || height % unit)
    throw BadFile("The manifest is damaged: its steps give ", width, " x ", height,
                  " px, which squares of ", unit, " do not fill. Copy or export the folder again.");
  grid = {height / side_, width / side_};
  has_overview_ = manifest.encoder && !manifest.encoder->any_size && grid.rows * grid.columns > 1;
}

void Tiling::cut(const Frame& frame, uint8_t* pixels, int threads) const {
  const Image scaled = plan_.apply(frame.image, frame.is_bgr, threads);
  const Size square = side_ == 1 ? scaled.size : Size{side_, side_};
  for (int64_t top = 0; top < scaled.size.height; top += square.height)
    for (int64_t left = 0; left < scaled.size.width; left += square.width)
      pixels = append(scaled.crop({left, top, square}), frame.is_bgr, pixels);
  if (!has_overview_) return;
  const Image& whole = preprocessing_.steps.back().op == "grid" ? frame.image : scaled;
  append(resize(whole, square, {0, 0, square}, preprocessing_.filter, threads), frame.is_bgr,
         pixels);
}

}  // namespace libfocus
