#include "formats/bundle.h"

#include <algorithm>
#include <cmath>

namespace libfocus {
namespace {

constexpr int kFormatVersion = 2;
constexpr size_t kMostBytes = 1 << 27;
constexpr char kRemedy[] = "Copy it again, or make it anew.";

// The first scale sets `shape`, and the others have to match it.
Uvc::Scale read_scale(const Json& json, Shape& shape) {
  Uvc::Scale scale{json["name"].one_of({"global", "instance"}), {}, 0, json["chance"].number()};
  const std::vector<Json> auc = json["auc"].items(1), heads = json["heads"].items(1);
  if (shape.empty())
    shape = {int64_t(auc.size()), int64_t(auc[0].numbers().size()),
             int64_t(heads[0]["direction"].numbers().size())};
  const auto require_size = [&](size_t size, int axis) {
    json.require(int64_t(size) == shape[axis], "heads that fit one table");
  };
  require_size(auc.size(), 0);
  for (const Json& layer : auc) {
    const std::vector<double> row = layer.numbers();
    require_size(row.size(), 1);
    for (const double value : row) scale.best_auc = std::max(scale.best_auc, value);
  }
  for (const Json& head : heads) {
    scale.heads.push_back({head["layer"].integer(0, shape[0] - 1),
                           head["head"].integer(0, shape[1] - 1), head["sigma"].number(),
                           head["direction"].numbers()});
    head["sigma"].require(scale.heads.back().sigma >= 0, "a number from 0");
    require_size(scale.heads.back().direction.size(), 2);
  }
  return scale;
}

Uvc read_uvc(const Json& json) {
  Uvc uvc{json["strength"].number(), {}, {}};
  for (const Json& scale : json["scales"].items(1))
    uvc.scales.push_back(read_scale(scale, uvc.shape));
  return uvc;
}

}  // namespace

std::vector<float> Uvc::shift(double at_strength) const {
  if (!std::isfinite(at_strength))
    throw BadArgument("The strength must be a finite number, not ", at_strength, ".");
  const double share = at_strength / double(scales.size());
  std::vector<double> table(elements(shape));
  for (const Scale& scale : scales) {
    for (const Head& head : scale.heads) {
      double* entry = &table[(head.layer * shape[1] + head.head) * shape[2]];
      for (const double component : head.direction) *entry++ += share * head.sigma * component;
    }
  }
  return {table.begin(), table.end()};
}

void Uvc::warn_of_doubts(const Warn& warn) const {
  for (const Scale& scale : scales) {
    if (scale.best_auc > scale.chance) continue;
    warn(text("No head separates clean from degraded at the ", scale.name,
              " scale: the best AUC is ", scale.best_auc, ", and luck alone may give ",
              scale.chance,
              ". These shifts may be noise. Calibrate on more images, or with another "
              "--degradation."));
  }
}

void Bundle::check_fits(const Manifest& manifest) const {
  if (source.fingerprint != manifest.source.fingerprint)
    throw BadFile("The bundle was made for other weights: those of ", family, " ", source.model,
                  ", not ", manifest.source.model, ". Make one for this checkpoint itself.");
  if (manifest.decoder) {
    if (!uvc || uvc->shape != manifest.decoder->shift_shape())
      throw BadFile("The bundle has no shifts for this decoder's heads.");
    return;
  }
  if (!recipe) throw BadFile("The bundle has no recipe for an encoder.");
  const Recipe& ours = manifest.encoder->recipe;
  if (recipe->layers != ours.layers)
    throw BadFile(
        "The bundle's source or focus layers are not this folder's, and layers are fixed at "
        "export. Export again with --bundle.");
  if (recipe->averages_values() != ours.averages_values())
    throw BadFile("The bundle's strategy is ", recipe->strategy, " and this folder's is ",
                  ours.strategy,
                  ", and value-mean is fixed at export. Export again with --bundle.");
}

Bundle parse_bundle(std::string_view source, const fs::path& path) try {
  const Json file = Json::parse(source);
  read_format_version(file, text(path), kFormatVersion);
  const std::string body = compact_member(source, "bundle");
  if (sha256_of_text(body) != file["sha256"].string())
    throw BadFile(path, " does not match its checksum, so it was edited or damaged. ", kRemedy);
  const Json json = Json::parse(body);  // the very text that was checked
  Bundle bundle{json["family"].string(), read_source(json["source"]), {}, {}};
  if (const auto recipe = json.find("recipe")) bundle.recipe = read_recipe(*recipe);
  if (const auto uvc = json.find("uvc")) bundle.uvc = read_uvc(*uvc);
  return bundle;
} catch (const JsonFault& fault) {
  throw BadFile(path, " is damaged or not a bundle: ", fault.what(), ". ", kRemedy);
}

Bundle read_bundle(const fs::path& path) { return parse_bundle(read_file(path, kMostBytes), path); }

}  // namespace libfocus
