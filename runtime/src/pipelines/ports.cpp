#include "pipelines/ports.h"

#include <algorithm>

#include "pipelines/masking.h"

namespace libfocus {
namespace {

constexpr int64_t kUsualPatches = 40 * 40;  // about a VGA photo, for an encoder of any size

void add_layout(Ports& ports, const EncoderSizes& sizes) {
  ports.inputs.insert(ports.inputs.end(), {{"grid", {2}}, {"windows", {sizes.windows}}});
}

int64_t most_tiles(const EncoderModel& model) {
  int64_t most = 1;
  for (const Size size : model.preprocessing.sizes())
    most = std::max(most, size.width / model.tile_size * (size.height / model.tile_size));
  return model.any_size ? 1 : most + (most > 1);
}

Profile encoder_profile(const Manifest& manifest, const std::string& graph) {
  const EncoderModel& model = *manifest.encoder;
  const int64_t most = model.most_tokens();
  const int64_t least = model.any_size ? model.patches_per_tile() : most;
  const int64_t usual = model.any_size ? std::min(kUsualPatches, most) : most;
  const int64_t window = model.any_size ? model.any_size->window : 1;
  const int64_t kept =
      std::min(Masking::checked_by(model.recipe).count(usual) + model.has_cls, usual);
  const auto inputs = [&](const EncoderSizes& sizes) {
    return (graph == kStage1 ? stage1_ports : stage2_ports)(manifest, sizes).inputs;
  };
  return {inputs({1, least, 1, 1}),
          inputs({std::min(most_tiles(model), model.max_batch), usual, kept,
                  divide_up(usual, window * window)}),
          inputs(largest_sizes(model))};
}

Profile decoder_profile(const DecoderModel& model, const std::string& graph) {
  int64_t usual_codes = 0;
  if (const auto& image = model.image_tokenizer) {
    const std::vector<Size> sizes = image->preprocessing.sizes();
    const Size squarest = *std::min_element(sizes.begin(), sizes.end(), [](Size a, Size b) {
      return std::abs(a.width - a.height) < std::abs(b.width - b.height);
    });
    int64_t longest = 0;
    for (const Size size : sizes) longest = std::max({longest, size.width, size.height});
    const auto inputs = [&](Size size) { return image_tokenizer_ports(*image, size).inputs; };
    if (graph == kImageTokenizer)
      return {inputs({2 * image->stride, 2 * image->stride}), inputs(squarest),
              inputs({longest, longest})};
    usual_codes = squarest.width * squarest.height / (image->stride * image->stride);
  }
  const auto inputs = [&](const DecoderSizes& sizes) {
    return (graph == kDecoder ? decoder_ports : sampler_ports)(model, sizes).inputs;
  };
  const int64_t most = model.max_length;
  return {inputs({1, 1}),
          inputs({std::min(usual_codes + 256, model.max_length),
                  std::min<int64_t>(128, model.max_block)}),
          inputs({most, model.max_block, 2, model.max_batch, most, most, most})};
}

}  // namespace

EncoderSizes largest_sizes(const EncoderModel& model) {
  return {model.max_batch, model.most_tokens(), model.most_tokens(),
          model.any_size ? model.any_size->max_windows : 1};
}

int64_t window_count(const EncoderModel& model, Grid grid) {
  if (!model.any_size) return 1;
  return divide_up(grid.rows, model.any_size->window) *
         divide_up(grid.columns, model.any_size->window);
}

Ports stage1_ports(const Manifest& manifest, const EncoderSizes& sizes) {
  const EncoderModel& model = *manifest.encoder;
  Shape pixels{sizes.tiles, model.square_size(), model.square_size(), 3};
  if (model.any_size) pixels.insert(pixels.begin() + 1, sizes.tokens);
  Ports ports{kStage1,
              {{"pixels", pixels}},
              {{"features", {sizes.tiles, sizes.tokens, model.width}},
               {"importance", {sizes.tiles, sizes.tokens}}}};
  if (model.any_size) add_layout(ports, sizes);
  return ports;
}

Ports stage2_ports(const Manifest& manifest, const EncoderSizes& sizes) {
  const EncoderModel& model = *manifest.encoder;
  const Shape by_token{sizes.tiles, sizes.tokens}, by_slot{sizes.tiles, sizes.kept};
  Ports ports{kStage2,
              {{"features", {sizes.tiles, sizes.tokens, model.width}}, {"slots", by_slot}},
              {{"embeddings", {sizes.tiles, model.outputs_for(sizes.tokens), model.output_width}},
               {"total", {sizes.tiles}}}};
  if (manifest.format_version == 1) return ports;
  ports.outputs.push_back({"keep", by_token});
  ports.inputs.push_back({"invert", {1}});
  if (!model.recipe.averages_values()) {
    ports.inputs.push_back({"offset", {1}});
    ports.inputs.push_back(model.any_size ? Port{"importance", by_token} : Port{"keys", by_slot});
  }
  if (model.any_size) add_layout(ports, sizes);
  return ports;
}

std::vector<std::pair<Port, Port>> cache_ports(const DecoderModel& model,
                                               const DecoderSizes& sizes) {
  const auto port = [&](const char* name, int64_t number, int64_t positions) {
    return Port{text(name, number),
                {sizes.copies * sizes.batch, model.heads, positions, model.head_size}};
  };
  std::vector<std::pair<Port, Port>> ports;
  for (int64_t n = 0; model.decodes_fast && n < 2 * model.layers; ++n)
    ports.emplace_back(port("cache_", n, sizes.cached), port("recorded_", n, sizes.record));
  return ports;
}

Ports decoder_ports(const DecoderModel& model, const DecoderSizes& sizes) {
  const Shape by_position{sizes.batch, sizes.length};
  Ports ports{kDecoder,
              {{"ids", by_position},
               {"present", by_position},
               {"answer", by_position},
               {"shift", model.shift_shape()},
               {"rows", {sizes.rows, sizes.batch}},
               {"guidance", {sizes.copies}}},
              {{"logits", {sizes.batch, sizes.rows, model.vocabulary}},
               {"activations", {sizes.batch, model.layers, model.heads * model.head_size}}}};
  if (model.decodes_fast)
    ports.inputs.insert(
        ports.inputs.end(),
        {{"start", {sizes.batch}}, {"fresh", {sizes.fresh}}, {"record", {sizes.record}}});
  for (const auto& [cache, recorded] : cache_ports(model, sizes)) {
    ports.inputs.push_back(cache);
    ports.outputs.push_back(recorded);
  }
  return ports;
}

Ports sampler_ports(const DecoderModel& model, const DecoderSizes& sizes) {
  const Shape ids{sizes.batch, sizes.length}, rows{sizes.rows, sizes.batch};
  Ports ports{kSampler,
              {{"logits", {sizes.batch, sizes.rows, model.vocabulary}},
               {"ids", ids},
               {"rows", rows},
               {"counts", {sizes.batch}},
               {"temperature", {1}},
               {"noise", {sizes.rows, model.draws()}},
               {"total", {sizes.batch}}},
              {{"next_ids", ids}, {"next_rows", rows}, {"next_total", {sizes.batch}}}};
  if (model.decodes_fast) ports.inputs.push_back({"threshold", {1}});
  return ports;
}

Ports image_tokenizer_ports(const ImageTokenizer& model, Size image) {
  const int64_t rows = image.height / model.stride, columns = image.width / model.stride;
  return {kImageTokenizer,
          {{"pixels", {image.height, image.width, 3}}},
          {{"codes", {rows, columns}}, {"latents", {model.channels, rows, columns}}}};
}

Profile profile_of(const Manifest& manifest, const std::string& graph) {
  return manifest.encoder ? encoder_profile(manifest, graph)
                          : decoder_profile(*manifest.decoder, graph);
}

}  // namespace libfocus
