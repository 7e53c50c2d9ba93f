#include "pipelines/encoder.h"

#include <algorithm>
#include <utility>

#include "pipelines/comparison.h"

namespace libfocus {
namespace {

constexpr float kHidden = -30000;  // an offset that hides a token, and still fits fp16

// 0 to `count` - 1, for each tile.
Ids counting(int64_t tiles, int64_t count) {
  Ids numbers(tiles * count);
  for (size_t n = 0; n < numbers.size(); ++n) numbers[n] = int32_t(n % count);
  return numbers;
}

}  // namespace

focus_sizes measure_tiles(const EncoderModel& model, size_t bytes, Grid grid) {
  const int64_t side = model.square_size(), unit = model.patches_per_side();
  int64_t tokens = model.most_tokens();
  if (model.any_size) {
    tokens = grid.rows * grid.columns;
    if (grid.rows < 1 || grid.columns < 1 || grid.rows % unit || grid.columns % unit ||
        tokens > model.any_size->max_patches ||
        window_count(model, grid) > model.any_size->max_windows)
      throw BadArgument("A grid has rows and columns that are multiples of ", unit, ", and up to ",
                        model.any_size->max_patches, " patches in ", model.any_size->max_windows,
                        " windows. This one is ", grid.rows, " x ", grid.columns, ".");
  }
  const size_t tile_bytes = elements({model.any_size ? tokens : 1, side, side, 3}),
               tiles = bytes / tile_bytes;
  if (!tiles || bytes % tile_bytes || (model.any_size && tiles > 1))
    throw BadArgument("The tiles' size is ", bytes, " bytes, and must be ",
                      model.any_size ? "" : "a multiple of ", tile_bytes, ".");
  const size_t image_tokens = elements({int64_t(tiles), model.outputs_for(tokens)});
  return {int32_t(grid.rows), int32_t(grid.columns),     bytes, tiles, size_t(tokens),
          image_tokens,       size_t(model.output_width)};
}

// On a CPU, one tile already fills the cores, and its activations stay in their caches.
Encoder::Encoder(const Manifest& manifest, const Backend& backend, void* stream)
    : manifest_(manifest),
      model_(*manifest.encoder),
      backend_(backend),
      max_batch_(backend.gpu ? model_.max_batch : 1),
      workspace_(backend, stream) {
  workspace_.finish([&] {
    workspace_.write("invert", std::vector<uint8_t>{false});
    workspace_.write("offset", std::vector{kHidden});
    if (!backend.gpu) return;
    // Room for the largest call, so that none allocates.
    const EncoderSizes most = largest_sizes(model_);
    const SelectionSizes selection{most.tiles, most.tokens, model_.width, most.tokens, false};
    workspace_.reserve("scratch", workspace_.device->scratch_to_select(selection));
    workspace_.reserve("stand_in", Port{"stand_in", {most.tiles, most.tokens}}.bytes());
    workspace_.reserve("keep", elements({most.tiles, most.tokens}));
    workspace_.bind({stage1_ports(manifest, most), stage2_ports(manifest, most)});
  });
}

void Encoder::check(const focus_buffer& buffer, size_t bytes, const char* name) const {
  if (!buffer.data || buffer.size < bytes)
    throw BadArgument("`", name, "` needs ", bytes, " bytes, and has ",
                      buffer.data ? buffer.size : 0, ".");
  if (buffer.memory != FOCUS_HOST && buffer.memory != FOCUS_DEVICE)
    throw BadArgument("The memory of `", name, "` is FOCUS_HOST or FOCUS_DEVICE, not ",
                      buffer.memory, ".");
  workspace_.device->check_pointer(buffer.data, Memory(buffer.memory));
}

void Encoder::encode(const focus_tiles& tiles, const Masking& masking,
                     const focus_buffer& embeddings, const focus_buffer* keep, const Ids* slots) {
  const Grid grid{tiles.rows, tiles.columns};
  const focus_sizes sizes = measure_tiles(model_, tiles.size, grid);
  const size_t embedding_bytes = sizes.image_tokens * sizes.width * sizeof(float);
  check({const_cast<uint8_t*>(tiles.data), tiles.size, tiles.memory}, tiles.size, "tiles");
  check(embeddings, embedding_bytes, "embeddings");
  if (keep) check(*keep, sizes.tiles * sizes.tokens, "keep");
  workspace_.finish([&] {
    for (size_t first = 0; first < sizes.tiles; first += max_batch_) {
      run({tiles.data + first * (tiles.size / sizes.tiles), Memory(tiles.memory), grid,
           std::min<int64_t>(max_batch_, sizes.tiles - first), int64_t(sizes.tokens),
           static_cast<char*>(embeddings.data) + first * (embedding_bytes / sizes.tiles),
           keep ? static_cast<char*>(keep->data) + first * sizes.tokens : nullptr},
          masking, slots);
    }
  });
}

void Encoder::run(const Batch& batch, const Masking& masking, const Ids* slots) {
  const int64_t count = masking.count(batch.tokens);
  const bool selects = !slots && count < batch.tokens, by_features = masking.strategy == "dpp";
  const int64_t kept = selects ? count + model_.has_cls
                       : slots ? int64_t(slots->size())
                               : batch.tokens;
  const EncoderSizes sizes{batch.tiles, batch.tokens, kept, window_count(model_, batch.grid)};
  const std::vector<Ports> stages{stage1_ports(manifest_, sizes), stage2_ports(manifest_, sizes)};
  const SelectionSizes selection{batch.tiles, batch.tokens, by_features ? model_.width : 1, count,
                                 model_.has_cls};

  const bool rebound = workspace_.bind(stages);
  if (!selects) {
    workspace_.write("slots", slots ? *slots : counting(batch.tiles, batch.tokens));
  } else if (!by_features) {
    // With these for features, DPP goes by importance alone. value-mean never drops CLS.
    std::vector<float> stand_in(batch.tiles * batch.tokens);
    for (int64_t tile = 0; tile < batch.tiles; ++tile)
      stand_in[tile * batch.tokens] = model_.has_cls && masking.strategy == "value-mean";
    workspace_.write("stand_in", stand_in);
  }
  if (model_.any_size) {
    workspace_.write("grid", Ids{int32_t(batch.grid.rows), int32_t(batch.grid.columns)});
    workspace_.write("windows", counting(1, sizes.windows));
  }
  workspace_.write("pixels", batch.pixels, stages[0].inputs[0].bytes(), batch.memory);

  const auto asked = selects ? std::pair(count, selection.width) : std::pair<int64_t, int64_t>();
  const bool repeats = std::exchange(last_selection_, asked) == asked && !rebound;
  const auto buffer = [&](const char* name) { return workspace_.reserve(name, 0); };
  workspace_.device->run(
      [&] {
        workspace_.run(kStage1);
        if (selects)
          workspace_.device->select(
              selection, {static_cast<float*>(buffer("importance")),
                          static_cast<float*>(buffer(by_features ? "features" : "stand_in")),
                          static_cast<int32_t*>(buffer("slots")), buffer("scratch")});
        workspace_.run(kStage2);
      },
      repeats);
  read_results(batch, stages[1]);
}

void Encoder::read_results(const Batch& batch, const Ports& stage2) {
  const Port keep{"keep", {batch.tiles, batch.tokens}};
  if (batch.keep && manifest_.format_version == 1) {
    const Ids slots = workspace_.read<int32_t>(stage2.inputs[1]);
    workspace_.write("keep", keep_from_slots(slots, batch.tiles, batch.tokens));
  }
  if (batch.keep) workspace_.read(keep, batch.keep);
  workspace_.read(stage2.outputs[0], batch.embeddings);
  evidence_.resize(batch.tiles * (1 + batch.tokens));
  workspace_.read({"total", {batch.tiles}}, evidence_.data());
  workspace_.read({"importance", keep.shape}, evidence_.data() + batch.tiles);
  workspace_.device->wait();
  if (!all_finite(evidence_))
    throw Mismatch(
        "The encoder's result is not finite in ", backend_.precision,
        ". Export with --images naming a folder that has such an image, or with --precision fp32.");
}

}  // namespace libfocus
