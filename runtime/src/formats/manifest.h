// `manifest.json`: what an engine folder holds. docs/engine-folder.md describes the format.

#pragma once

#include <array>
#include <map>
#include <optional>

#include "formats/files.h"
#include "formats/json.h"
#include "images/preprocessing.h"
#include "shape.h"

namespace libfocus {

constexpr char kManifest[] = "manifest.json", kProbe[] = "probe.npz", kBundle[] = "default.bundle";
constexpr char kStage1[] = "stage1.onnx", kStage2[] = "stage2.onnx";
constexpr char kSelection[] = "selection.onnx";
constexpr char kDecoder[] = "decoder.onnx", kSampler[] = "sampler.onnx";
constexpr char kImageTokenizer[] = "image_tokenizer.onnx", kTextTokenizer[] = "tokenizer.json";

using Ids = std::vector<int32_t>;

struct Source {
  std::string model, fingerprint;
};

struct Recipe {
  std::array<int64_t, 4> layers;  // the first and last source layer, then focus layer
  double ratio;
  std::string strategy;

  bool averages_values() const { return strategy == "value-mean"; }
};

// Of an encoder that takes a whole image as its one tile, and attends within windows.
struct AnySize {
  int64_t window, max_patches, max_windows;
};

// The template's text on either side of the user's, which a token may span.
struct Question {
  std::string before, after;
  bool trim;
};

struct TileMarks {
  std::string tile;  // before each, with {row} and {column}, which count from 1
  std::string row_end, overview, alone;
};

// All but `question` is markup.
struct EncoderLayout {
  bool add_start;
  std::string opening, image_end, closing;
  Question question;
  std::optional<TileMarks> tiles;
  std::optional<int64_t> merge;  // patches along an embedding's side, if it has a row and a column
};

struct EncoderModel {
  Recipe recipe;
  Preprocessing preprocessing;
  int64_t tile_size, patch_size, registers, width, output_tokens, output_width, max_batch;
  bool has_cls;
  std::optional<AnySize> any_size;
  std::optional<EncoderLayout> layout;

  int64_t patches_per_side() const { return tile_size / patch_size; }
  int64_t patches_per_tile() const { return patches_per_side() * patches_per_side(); }
  int64_t square_size() const { return any_size ? patch_size : tile_size; }
  // Of a tile, or of the largest image.
  int64_t most_tokens() const {
    return has_cls + registers + (any_size ? any_size->max_patches : patches_per_tile());
  }
  int64_t outputs_for(int64_t tokens) const {
    return output_tokens * (any_size ? tokens / patches_per_tile() : 1);
  }
};

struct ImageTokenizer {
  Preprocessing preprocessing;
  int64_t stride, channels;
};

struct PromptPart {
  enum Kind { kTokens, kQuestion, kCodes } kind;
  Ids ids;  // the tokens, or what ends each row of codes
  int32_t offset;
};

struct Layout {
  std::vector<PromptPart> prompt;
  Ids closing;
  Question question;
};

struct DecoderModel {
  int64_t layers, heads, head_size, vocabulary, group_size, max_length, max_block, max_batch;
  int32_t mask_id;
  Ids end_ids;  // end of text comes first
  std::optional<Layout> layout;
  std::optional<ImageTokenizer> image_tokenizer;
  bool decodes_fast;  // its graphs take a cache and a threshold

  Shape shift_shape() const { return {layers, heads, head_size}; }
  // The random numbers that one proposal takes.
  int64_t draws() const { return divide_up(vocabulary, group_size) + group_size; }
};

struct FileRecord {
  int64_t size;
  std::string sha256;
};

// One set of TensorRT engines, and what it runs on.
struct Build {
  std::string library, version;
  std::optional<std::string> gpu;
  std::vector<std::string> stages;
};

struct Manifest {
  std::string json;
  int format_version;
  std::string family, target, precision;
  std::string integers;  // int8 or int4, if it is quantized
  Source source;
  std::map<std::string, FileRecord> files;
  std::vector<Build> builds;
  std::optional<EncoderModel> encoder;  // one of these two
  std::optional<DecoderModel> decoder;

  std::vector<std::string> graphs() const;   // those that a GPU runs
  std::string precision_as_written() const;  // of a backend that runs the graphs' own types
  // No TF32. What is fp32 in a decoder's graphs, such as the image tokenizer, is meant to be.
  bool needs_exact_fp32() const { return decoder || precision_as_written() == "fp32"; }
};

Source read_source(const Json& source);
Recipe read_recipe(const Json& recipe);

Manifest parse_manifest(std::string json, const fs::path& path);
Manifest read_manifest(const fs::path& folder);

}  // namespace libfocus
