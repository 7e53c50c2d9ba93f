// From a frame to the pixels that a model's first graph takes.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

struct Frame {
  Image image;
  bool is_bgr;
};

struct Grid {
  int64_t rows, columns;
};

// Squares in row order. Several tiles are followed by an overview. A decoder has one whole image.
class Tiling {
 public:
  Tiling(const Manifest& manifest, Size frame);

  size_t bytes() const {
    return elements({grid.rows * grid.columns + has_overview_, side_, side_, 3});
  }
  void cut(const Frame& frame, uint8_t* pixels, int threads) const;

  Grid grid;

 private:
  const Preprocessing& preprocessing_;
  Plan plan_;
  int64_t side_;
  bool has_overview_;
};

}  // namespace libfocus
