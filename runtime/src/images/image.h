// Pictures of three bytes a pixel.

#pragma once

#include <cstdint>
#include <memory>

#include "error.h"

namespace libfocus {

struct Size {
  int64_t width, height;
};

struct Box {
  int64_t left, top;
  Size size;
};

// Copies and crops share their pixels.
struct Image {
  const uint8_t* data;
  Size size;
  size_t stride;
  std::shared_ptr<uint8_t[]> owner;  // null for the caller's frame

  static Image blank(Size size) {
    const std::shared_ptr<uint8_t[]> pixels(new uint8_t[size.width * size.height * 3]);
    return {pixels.get(), size, size_t(size.width) * 3, pixels};
  }
  const uint8_t* at(int64_t x, int64_t y) const { return data + y * stride + x * 3; }
  // Only for an image from `blank`.
  uint8_t* writable(int64_t x, int64_t y) const { return owner.get() + (at(x, y) - owner.get()); }
  Image crop(const Box& box) const { return {at(box.left, box.top), box.size, stride, owner}; }
};

inline void check_image_size(Size size) {
  constexpr int64_t kMostSide = 1 << 20, kMostPixels = 1 << 28;
  if (size.width < 1 || size.height < 1 || size.width > kMostSide || size.height > kMostSide ||
      size.width * size.height > kMostPixels)
    throw BadArgument("An image has sides of 1 to ", kMostSide,
                      " px and up to 268 megapixels, not ", size.width, " x ", size.height, ".");
}

}  // namespace libfocus
