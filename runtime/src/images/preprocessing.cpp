// The arithmetic, down to its order and rounding, is that of each model's published processor.

#include "images/preprocessing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "shape.h"

namespace libfocus {
namespace {

constexpr int64_t kMostPaddedSide = 16384, kMostAspect = 200, kMostSteps = 16;

int64_t side_of(const Json& json) { return json.integer(1, 8192); }
double ratio(int64_t a, int64_t b) { return double(a) / double(b); }
int64_t half_to_even(double value) { return std::llrint(value); }

Image padded(const Image& image, Size size, Plan::Colour colour) {
  const Image square = Image::blank(size);
  const int64_t left = (size.width - image.size.width) / 2,
                top = (size.height - image.size.height) / 2;
  std::vector<uint8_t> plain(square.stride);
  for (size_t n = 0; n < plain.size(); ++n) plain[n] = colour[n % 3];
  for (int64_t y = 0; y < size.height; ++y) {
    std::memcpy(square.writable(0, y), plain.data(), plain.size());
    if (top <= y && y < top + image.size.height)
      std::memcpy(square.writable(left, y), image.at(0, y - top), image.size.width * 3);
  }
  return square;
}

Size with_long_side(Size size, int64_t long_side, int64_t multiple) {
  const double aspect = ratio(size.width, size.height), side = double(long_side);
  const auto whole = [&](double value) {
    return std::max<int64_t>(round_up(int64_t(value), multiple), 1);
  };
  return size.width >= size.height ? Size{long_side, whole(side / aspect)}
                                   : Size{whole(side * aspect), long_side};
}

void cover(Plan& plan, int64_t short_side, int64_t crop, bool round_offset) {
  const int64_t shortest = std::min(plan.size.width, plan.size.height);
  const auto scaled = [&](int64_t side) { return int64_t(ratio(short_side * side, shortest)); };
  const auto offset = [&](int64_t side) {
    return round_offset ? half_to_even(ratio(side - crop, 2)) : (side - crop) / 2;
  };
  const Size size{scaled(plan.size.width), scaled(plan.size.height)};
  plan.scale(size, Box{offset(size.width), offset(size.height), {crop, crop}});
}

void nearest(Plan& plan, const std::vector<Size>& sizes) {
  const auto scale_to_cover = [&](Size size) {
    return std::max(ratio(size.width, plan.size.width), ratio(size.height, plan.size.height));
  };
  const auto likeness = [&](Size size) {
    const double scale_to_fit =
        std::min(ratio(size.width, plan.size.width), ratio(size.height, plan.size.height));
    return std::tuple(scale_to_fit / scale_to_cover(size), size.width, size.height);
  };
  const Size crop = *std::max_element(sizes.begin(), sizes.end(),
                                      [&](Size a, Size b) { return likeness(a) < likeness(b); });
  while (scale_to_cover(crop) <= 0.5)
    plan.scale({plan.size.width / 2, plan.size.height / 2}, {}, Filter::kBox);
  const auto scaled = [&](int64_t side) {
    return half_to_even(double(side) * scale_to_cover(crop));
  };
  const Size size{scaled(plan.size.width), scaled(plan.size.height)};
  plan.scale(size, Box{(size.width - crop.width) / 2, (size.height - crop.height) / 2, crop});
}

void align(Plan& plan, int64_t multiple) {
  const int64_t long_side = round_up(std::max(plan.size.width, plan.size.height), multiple);
  const Size size = with_long_side(plan.size, long_side, multiple);
  plan.scale({std::max(size.width, multiple), std::max(size.height, multiple)});
}

void grid(Plan& plan, int64_t side, int64_t least, int64_t most) {
  Size best{side, side};
  double gap = INFINITY;
  for (int64_t tiles = least; tiles <= most; ++tiles) {
    // Of two that are equally near, the larger wins if the image has half its pixels.
    const bool fills = 2 * plan.size.width * plan.size.height > tiles * side * side;
    for (int64_t columns = 1; columns <= tiles; ++columns) {
      if (tiles % columns) continue;
      const int64_t rows = tiles / columns;
      const double apart =
          std::abs(ratio(plan.size.width, plan.size.height) - ratio(columns, rows));
      if (apart < gap || (apart == gap && fills)) best = {columns * side, rows * side}, gap = apart;
    }
  }
  plan.scale(best);
}

void area(Plan& plan, int64_t unit, int64_t least, int64_t most) {
  const int64_t longest = kMostAspect * std::min(plan.size.width, plan.size.height);
  const int64_t width = std::min(plan.size.width, longest),
                height = std::min(plan.size.height, longest);
  const auto in_units = [&](auto count) {
    return Size{int64_t(count(double(width))) * unit, int64_t(count(double(height))) * unit};
  };
  Size size = in_units([&](double side) { return half_to_even(side / double(unit)); });
  if (size.width * size.height > most) {
    const double shrink = std::sqrt(ratio(width * height, most));
    size = in_units(
        [&](double side) { return std::max(std::floor(side / shrink / double(unit)), 1.0); });
  } else if (size.width * size.height < least) {
    const double grow = std::sqrt(ratio(least, width * height));
    size = in_units([&](double side) { return std::ceil(side * grow / double(unit)); });
  }
  plan.scale(size);
}

Step read_step(const Json& json) {
  Step step{
      json["op"].one_of({"pad", "cover", "nearest", "fit", "align", "stretch", "grid", "area"}),
      {},
      {}};
  if (step.op == "pad") {
    Plan::Colour colour;
    size_t n = 0;
    for (const Json& level : json["colour"].items(3, 3))
      colour[n++] = uint8_t(level.integer(0, 255));
    step.extend = [=](Plan& plan) { plan.pad(colour); };
  } else if (step.op == "cover") {
    const int64_t short_side = side_of(json["short_side"]), crop = side_of(json["crop"]);
    const bool round_offset = json.find("round_offset") && json["round_offset"].boolean();
    step.extend = [=](Plan& plan) { cover(plan, short_side, crop, round_offset); };
  } else if (step.op == "nearest") {
    for (const Json& size : json["sizes"].items(1)) {
      const std::vector<Json> sides = size.items(2, 2);
      step.sizes.push_back({side_of(sides[0]), side_of(sides[1])});
    }
    step.extend = [sizes = step.sizes](Plan& plan) { nearest(plan, sizes); };
  } else if (step.op == "fit") {
    const int64_t long_side = side_of(json["long_side"]);
    step.extend = [=](Plan& plan) { plan.scale(with_long_side(plan.size, long_side, 2)); };
  } else if (step.op == "align") {
    const int64_t multiple = side_of(json["multiple"]);
    step.extend = [=](Plan& plan) { align(plan, multiple); };
  } else if (step.op == "stretch") {
    const int64_t side = side_of(json["side"]);
    step.extend = [=](Plan& plan) { plan.scale({side, side}); };
  } else if (step.op == "grid") {
    const int64_t side = side_of(json["side"]), least = json["least"].integer(1, 256);
    const int64_t most = json["most"].integer(least, 256);
    step.extend = [=](Plan& plan) { grid(plan, side, least, most); };
    step.sizes = {{most * side, side}};
  } else {
    const int64_t unit = side_of(json["multiple"]), least = json["min_pixels"].integer(1, 1 << 26);
    const int64_t most = json["max_pixels"].integer(1, 1 << 26);
    step.extend = [=](Plan& plan) { area(plan, unit, least, most); };
  }
  return step;
}

}  // namespace

void Plan::pad(Colour colour) {
  const int64_t side = std::max(size.width, size.height);
  if (side > kMostPaddedSide)
    throw BadArgument("The image is ", side, " px long, and this model pads up to ",
                      kMostPaddedSide, " px.");
  size = {side, side};
  operations_.push_back({size, {}, filter_, colour});
}

void Plan::scale(Size to, std::optional<Box> crop, std::optional<Filter> filter) {
  operations_.push_back({to, crop.value_or(Box{0, 0, to}), filter.value_or(filter_), {}});
  size = operations_.back().crop.size;
  check_image_size(size);
}

Image Plan::apply(Image image, bool is_bgr, int threads) const {
  for (const Operation& operation : operations_) {
    if (auto colour = operation.padding) {
      if (is_bgr) std::swap((*colour)[0], (*colour)[2]);
      image = padded(image, operation.size, *colour);
    } else {
      image = resize(image, operation.size, operation.crop, operation.filter, threads);
    }
  }
  return image;
}

Plan Preprocessing::plan(Size input) const {
  check_image_size(input);
  Plan plan(input, filter);
  for (const Step& step : steps) step.extend(plan);
  return plan;
}

std::vector<Size> Preprocessing::sizes() const {
  return steps.back().sizes.empty() ? std::vector{plan({1, 1}).size} : steps.back().sizes;
}

Preprocessing read_preprocessing(const Json& json) {
  Preprocessing preprocessing{{}, Filter(json["resample"].integer(0, 5))};
  for (const Json& step : json["steps"].items(1, kMostSteps))
    preprocessing.steps.push_back(read_step(step));
  return preprocessing;
}

}  // namespace libfocus
