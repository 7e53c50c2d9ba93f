#include "formats/manifest.h"

#include <algorithm>

namespace libfocus {
namespace {

constexpr int kFormatVersion = 3;
constexpr int64_t kMostLayers = 1024;
constexpr size_t kMostBytes = 1 << 20;
constexpr int64_t kMostSize = 1 << 22;  // far above any model's, and two of them multiply safely
constexpr int64_t kMostSide = 8192;

int64_t positive(const Json& value) { return value.integer(1, kMostSize); }

// There is no way out of the folder.
std::string file_name(const Json& place, const std::string& name) {
  constexpr char kAllowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
  place.require(!name.empty() && name[0] != '.' && name[0] != '-' &&
                    name.find_first_not_of(kAllowed) == name.npos,
                "plain file names");
  return name;
}

Build read_build(const Json& json) {
  Build build{
      json["library"].one_of({"tensorrt", "tensorrt_rtx"}), json["version"].string(), {}, {}};
  if (const auto gpu = json.find("gpu")) build.gpu = gpu->string();
  for (const Json& name : json["stages"].items())
    build.stages.push_back(file_name(name, name.string()));
  return build;
}

Question read_question(const Json& json) {
  return {json["before"].string(), json["after"].string(), json["trim"].boolean()};
}

EncoderLayout read_layout(const Json& json, const EncoderModel& model) {
  EncoderLayout layout{};
  layout.add_start = json["add_start"].boolean();
  layout.opening = json["opening"].string();
  layout.image_end = json["image_end"].string();
  layout.question = read_question(json["question"]);
  layout.closing = json["closing"].string();
  if (const auto marks = json.find("tiles")) {
    marks->require(!model.any_size, "no marks for tiles with any_size");
    layout.tiles = {(*marks)["tile"].string(), (*marks)["row_end"].string(),
                    (*marks)["overview"].string(), (*marks)["alone"].string()};
  }
  if (const auto merge = json.find("merge")) {
    layout.merge = positive(*merge);
    merge->require(
        model.any_size && layout.merge == model.patches_per_side() && model.output_tokens == 1,
        "the patches along one embedding's side");
  }
  return layout;
}

EncoderModel read_encoder(const Json& json) {
  const Json shapes = json["shapes"];
  EncoderModel model{};
  model.recipe = read_recipe(json["recipe"]);
  model.preprocessing = read_preprocessing(json["preprocessing"]);
  model.tile_size = shapes["tile_size"].integer(1, kMostSide);
  model.patch_size = shapes["patch_size"].integer(1, model.tile_size);
  model.has_cls = shapes["has_cls"].boolean();
  model.width = positive(shapes["width"]);
  model.output_tokens = positive(shapes["output_tokens"]);
  model.output_width = positive(shapes["output_width"]);
  model.max_batch = positive(shapes["max_batch"]);
  if (const auto registers = shapes.find("registers"))
    model.registers = registers->integer(0, kMostSize);
  if (const auto any = shapes.find("any_size")) {
    model.any_size = {positive((*any)["window"]), positive((*any)["max_patches"]),
                      positive((*any)["max_windows"])};
    shapes.require(!model.has_cls && !model.registers, "no CLS or registers with any_size");
  }
  json["preprocessing"].require(model.any_size.has_value() == model.preprocessing.gives_patches(),
                                "`area` as the last step with any_size, and only then");
  if (const auto layout = json.find("layout")) model.layout = read_layout(*layout, model);
  return model;
}

Ids read_ids(const std::optional<Json>& list, const DecoderModel& model, size_t least = 0) {
  Ids ids;
  if (!list) return ids;
  for (const Json& id : list->items(least))
    ids.push_back(int32_t(id.integer(0, model.vocabulary - 1)));
  return ids;
}

Layout read_layout(const Json& json, const DecoderModel& model) {
  Layout layout{};
  for (const Json& part : json["prompt"].items()) {
    const std::string kind = part["part"].one_of({"tokens", "question", "codes"});
    if (kind == "tokens") {
      layout.prompt.push_back({PromptPart::kTokens, read_ids(part["ids"], model), 0});
    } else if (kind == "codes") {
      layout.prompt.push_back({PromptPart::kCodes, read_ids(part.find("row_end"), model),
                               int32_t(part["offset"].integer(0, model.vocabulary - 1))});
    } else {
      layout.prompt.push_back({PromptPart::kQuestion, {}, 0});
      layout.question = read_question(part);
    }
  }
  layout.closing = read_ids(json.find("closing"), model);
  return layout;
}

DecoderModel read_decoder(const Json& json) {
  const Json shapes = json["shapes"];
  DecoderModel model{};
  model.layers = shapes["layers"].integer(1, kMostLayers);
  model.heads = positive(shapes["heads"]);
  model.head_size = positive(shapes["head_size"]);
  model.vocabulary = positive(shapes["vocabulary"]);
  model.group_size = positive(shapes["group_size"]);
  model.max_length = positive(shapes["max_length"]);
  model.max_block = positive(shapes["max_block"]);
  model.max_batch = positive(shapes["max_batch"]);
  model.mask_id = int32_t(json["mask_id"].integer(0, model.vocabulary - 1));
  model.end_ids = read_ids(json["end_ids"], model, 1);
  if (const auto layout = json.find("layout")) model.layout = read_layout(*layout, model);
  if (const auto image = json.find("image_tokenizer"))
    model.image_tokenizer = {read_preprocessing((*image)["preprocessing"]),
                             (*image)["stride"].integer(1, kMostSide),
                             positive((*image)["channels"])};
  return model;
}

void check_listed(const Manifest& manifest) {
  std::vector<std::string> needed = manifest.graphs();
  const size_t graphs = needed.size();
  needed.push_back(kProbe);
  if (manifest.encoder) needed.push_back(kSelection);
  if (manifest.decoder && manifest.decoder->layout) needed.push_back(kTextTokenizer);
  for (const Build& build : manifest.builds) {
    if (build.stages.size() != graphs)
      throw JsonFault("a build does not have one engine for each graph");
    needed.insert(needed.end(), build.stages.begin(), build.stages.end());
  }
  for (const std::string& name : needed)
    if (!manifest.files.count(name)) throw JsonFault("it has no checksum for " + name);
}

void check_seal(const std::string& source, const std::string& sha256, const fs::path& path) {
  std::string blanked = compact(source);
  if (const size_t place = blanked.find(sha256); place != blanked.npos)
    blanked.erase(place, sha256.size());
  if (sha256_of_text(blanked) != sha256)
    throw BadFile(path,
                  " does not match its checksum, so it was edited or damaged. Copy or export the "
                  "folder again. To edit it on purpose, remove its last key, sha256.");
}

}  // namespace

std::vector<std::string> Manifest::graphs() const {
  if (encoder) return {kStage1, kStage2};
  if (decoder->image_tokenizer) return {kDecoder, kSampler, kImageTokenizer};
  return {kDecoder, kSampler};
}

std::string Manifest::precision_as_written() const {
  if (target == "cpu" && precision == "bf16")
    throw Unavailable(
        "This folder asks for bf16 on a CPU, which only OpenVINO computes. Export it again without "
        "--precision.");
  return precision == "auto" ? "fp32" : precision;
}

Source read_source(const Json& source) {
  return {source["model"].string(), source["fingerprint"].string()};
}

Recipe read_recipe(const Json& json) {
  Recipe recipe{{}, json["ratio"].number(), "dpp"};
  json["ratio"].require(0 <= recipe.ratio && recipe.ratio <= 1, "a number from 0 to 1");
  size_t n = 0;
  for (const char* range : {"source_layers", "focus_layers"})
    for (const Json& layer : json[range].items(2, 2))
      recipe.layers[n++] = layer.integer(0, kMostSize);
  if (const auto strategy = json.find("strategy"))
    recipe.strategy = strategy->one_of({"dpp", "topk", "value-mean", "none"});
  return recipe;
}

Manifest parse_manifest(std::string source, const fs::path& path) try {
  const Json json = Json::parse(source);
  Manifest manifest{};
  manifest.format_version = read_format_version(json, text(path), kFormatVersion);
  manifest.json = std::move(source);
  manifest.family = json["family"].string();
  manifest.source = read_source(json["source"]);
  manifest.target = json["target"].one_of({"cpu", "cuda", "tensorrt"});
  manifest.precision = json["precision"].one_of({"auto", "fp32", "fp16", "bf16"});
  if (const auto quantization = json.find("quantization"))
    manifest.integers = (*quantization)["type"].one_of({"int8", "int4"});
  const Json files = json["files"];
  for (const std::string& name : files.keys()) {
    const Json file = files[file_name(files, name)];
    manifest.files[name] = {file["size"].integer(0, int64_t{1} << 50), file["sha256"].string()};
  }
  if (const auto builds = json.find("builds"))
    for (const Json& build : builds->items()) manifest.builds.push_back(read_build(build));
  if (json["pipeline"].one_of({"encoder", "decoder"}) == "encoder") {
    manifest.encoder = read_encoder(json);
  } else {
    manifest.decoder = read_decoder(json);
    manifest.decoder->decodes_fast = manifest.format_version >= 3;
  }
  check_listed(manifest);
  if (const auto sha256 = json.find("sha256")) check_seal(manifest.json, sha256->string(), path);
  return manifest;
} catch (const JsonFault& fault) {
  throw BadFile(path, " is damaged: ", fault.what(), ". Copy or export the folder again.");
}

Manifest read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifest;
  if (std::error_code error; !fs::exists(path, error) && !error)
    throw BadFile(folder, " is not an engine folder: it has no ", kManifest,
                  ". Make one with `focus-export FAMILY --out DIR`.");
  return parse_manifest(read_file(path, kMostBytes), path);
}

}  // namespace libfocus
