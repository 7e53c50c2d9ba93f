// Image geometry, as general steps with parameters. Normalisation is in the graphs.

#pragma once

#include <array>
#include <optional>
#include <vector>

#include "formats/json.h"
#include "images/resampling.h"

namespace libfocus {

// What the steps do to an image of one size. Making it reads no pixel.
class Plan {
 public:
  using Colour = std::array<uint8_t, 3>;

  Plan(Size input, Filter filter) : size(input), filter_(filter) {}

  void pad(Colour colour);
  void scale(Size to, std::optional<Box> crop = {}, std::optional<Filter> filter = {});
  Image apply(Image image, bool is_bgr, int threads) const;

  Size size;  // so far

 private:
  struct Operation {
    Size size;
    Box crop;
    Filter filter;
    std::optional<Colour> padding;
  };
  Filter filter_;
  std::vector<Operation> operations_;
};

struct Step {
  std::string op;
  std::function<void(Plan&)> extend;
  std::vector<Size> sizes;  // every size that it gives, if those are listed
};

struct Preprocessing {
  std::vector<Step> steps;
  Filter filter;

  Plan plan(Size input) const;
  bool gives_patches() const { return steps.back().op == "area"; }
  // Every size that a decoder's steps give, and those of an encoder's with the most tiles.
  std::vector<Size> sizes() const;
};

Preprocessing read_preprocessing(const Json& json);

}  // namespace libfocus
