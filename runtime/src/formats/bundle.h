// A bundle: what was measured for one checkpoint. docs/bundles.md describes the format.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

struct Uvc {
  struct Head {
    int64_t layer, head;
    double sigma;
    std::vector<double> direction;
  };
  struct Scale {
    std::string name;
    std::vector<Head> heads;
    double best_auc, chance;
  };

  double strength;
  Shape shape;  // layers, heads, head size
  std::vector<Scale> scales;

  std::vector<float> shift(double at_strength) const;
  void warn_of_doubts(const Warn& warn) const;
};

struct Bundle {
  std::string family;
  Source source;
  std::optional<Recipe> recipe;  // for an encoder
  std::optional<Uvc> uvc;        // for a decoder

  void check_fits(const Manifest& manifest) const;
};

Bundle parse_bundle(std::string_view json, const fs::path& path);
Bundle read_bundle(const fs::path& path);

}  // namespace libfocus
