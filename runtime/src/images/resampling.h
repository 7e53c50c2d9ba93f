// Resizing that gives Pillow's levels exactly, as the models' own processors do.
//
// No general library will do: Pillow rounds its weights to 22 bits and each pass to 8, and even
// exact arithmetic ends two levels from it once resizes follow one another.

#pragma once

#include "images/image.h"

namespace libfocus {

enum class Filter { kNearest, kLanczos, kBilinear, kBicubic, kBox, kHamming };  // Pillow's numbers

// The `crop` of the image scaled to `size`. Nothing else is computed, and any part of `crop` that
// lies outside is black. A `threads` of 0 is every core.
Image resize(const Image& image, Size size, const Box& crop, Filter filter, int threads);

}  // namespace libfocus
