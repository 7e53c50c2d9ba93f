#include "engine.h"

#include <cstdio>

#include "choice.h"
#include "pipelines/prompt.h"

namespace libfocus {
namespace {

// What a GPU holds is released on that GPU. If it can no longer be entered, it is released anyway.
Owned try_to_enter(const Backend& backend) noexcept try {
  return backend.enter();
} catch (const std::exception&) {
  return nullptr;
}

}  // namespace

Engine::Engine(const fs::path& path, const focus_load_options& options)
    : folder(open_folder(path)), threads(options.threads) {
  const Manifest& manifest = folder.manifest;
  const Warn warn = [&](const std::string& message) {
    if (options.warn) return options.warn(message.c_str(), options.warn_data);
    std::fprintf(stderr, "libfocus: %s\n", message.c_str());
  };
  const bool has_shifts = manifest.decoder && manifest.files.count(kBundle);
  if (options.bundle || has_shifts)  // an encoder's own recipe is in its manifest
    bundle_ = read_bundle(options.bundle ? options.bundle : path / kBundle);
  if (bundle_) bundle_->check_fits(manifest);
  backend = open_backend(folder, options.backend ? options.backend : "auto", threads, warn);

  info.backend = backend.description.c_str();
  info.manifest = manifest.json.c_str();
  info.on_gpu = backend.gpu.has_value();
  info.is_decoder = manifest.decoder.has_value();
  info.before_question = info.after_question = "";
  info.add_start = manifest.encoder && encoder().layout && encoder().layout->add_start;
  if (!manifest.decoder) return;
  info.calibrated = bool(bundle_);
  info.mask_id = manifest.decoder->mask_id;
  if (const auto& layout = manifest.decoder->layout) {
    info.trim_question = layout->question.trim;
    info.before_question = layout->question.before.c_str();
    info.after_question = layout->question.after.c_str();
  }
  if (bundle_) {
    bundle_->uvc->warn_of_doubts(warn);
  } else {
    warn(
        "Running uncalibrated: with no bundle, this is the unmodified model. Make one with "
        "`focus-export calibrate`.");
  }
}

Engine::~Engine() {
  const Owned on_gpu = try_to_enter(backend);
  backend.graphs.clear();
}

const EncoderModel& Engine::encoder() const {
  if (folder.manifest.encoder) return *folder.manifest.encoder;
  throw BadArgument(folder.path, " holds a decoder, ", folder.manifest.family,
                    ". Use focus_generate.");
}

const DecoderModel& Engine::decoder() const {
  if (folder.manifest.decoder) return *folder.manifest.decoder;
  throw BadArgument(folder.path, " holds an encoder, ", folder.manifest.family,
                    ". Use focus_encode_frame.");
}

focus_sizes Engine::measure(Size frame) const {
  const Tiling tiling(folder.manifest, frame);
  if (folder.manifest.encoder) return measure_tiles(encoder(), tiling.bytes(), tiling.grid);
  return {int32_t(tiling.grid.rows), int32_t(tiling.grid.columns), tiling.bytes(), 0, 0, 0, 0};
}

std::vector<float> Engine::shift(const focus_decode_options& options) const {
  if (bundle_)
    return bundle_->uvc->shift(options.has_strength ? options.strength : bundle_->uvc->strength);
  if (options.has_strength && options.strength)
    throw BadArgument("A strength scales a bundle's shifts, and there is no bundle.");
  return std::vector<float>(elements(decoder().shift_shape()));
}

Context::Context(std::shared_ptr<const Engine> shared, void* stream) : engine(std::move(shared)) {
  const Manifest& manifest = engine->folder.manifest;
  const Owned on_gpu = engine->backend.enter();
  if (manifest.encoder) {
    encoder_.emplace(manifest, engine->backend, stream);
  } else {
    decoder_.emplace(*manifest.decoder, engine->backend, stream);
  }
}

Context::~Context() {
  const Owned on_gpu = try_to_enter(engine->backend);
  encoder_.reset();
  decoder_.reset();
}

void Context::encode(const Frame& frame, const focus_encode_options& options,
                     const focus_buffer& embeddings, const focus_buffer* keep) {
  engine->encoder();  // refuses a decoder
  const Tiling tiling(engine->folder.manifest, frame.image.size);
  const std::lock_guard turn(mutex_);
  pixels_.resize(tiling.bytes());
  tiling.cut(frame, pixels_.data(), engine->threads);
  encode(focus_tiles{pixels_.data(), pixels_.size(), FOCUS_HOST, int32_t(tiling.grid.rows),
                     int32_t(tiling.grid.columns)},
         options, embeddings, keep);
}

void Context::encode(const focus_tiles& tiles, const focus_encode_options& options,
                     const focus_buffer& embeddings, const focus_buffer* keep) {
  engine->encoder();  // refuses a decoder
  const Masking masking = Masking::asked_by(options, engine->recipe());
  const std::lock_guard turn(mutex_);
  const Owned on_gpu = engine->backend.enter();
  encoder_->encode(tiles, masking, embeddings, keep);
}

Ids Context::generate(const std::optional<Frame>& frame, const Ids& question, size_t length,
                      const focus_decode_options& options) {
  const DecoderModel& model = engine->decoder();
  const Decoding decoding(model, options, !options.ignore_end);
  const std::vector<float> shift = engine->shift(options);
  Ids ids = sequence_for(model, {}, 1, question, length);  // its checks come before any long work
  if (!frame && model.image_tokenizer)
    throw BadArgument(engine->folder.manifest.family,
                      " answers questions about an image. Give one.");

  const std::lock_guard turn(mutex_);
  const Owned on_gpu = engine->backend.enter();
  if (frame) {
    const Tiling tiling(engine->folder.manifest, frame->image.size);
    pixels_.resize(tiling.bytes());
    tiling.cut(*frame, pixels_.data(), engine->threads);
    const Ids codes = decoder_->tokenize(pixels_, {tiling.grid.columns, tiling.grid.rows});
    ids = sequence_for(model, codes, tiling.grid.columns / model.image_tokenizer->stride, question,
                       length);
  }
  ids = decoder_->unmask(ids, shift, decoding);
  const auto end = ids.end() - model.layout->closing.size(), begin = end - length;
  const auto ends = [&](int32_t id) { return decoding.stop && ends_answer(model, id); };
  return {begin, std::find_if(begin, end, ends)};
}

Ids Context::unmask(const Ids& ids, const focus_decode_options& options) {
  const Decoding decoding(engine->decoder(), options, false);
  const std::lock_guard turn(mutex_);
  const Owned on_gpu = engine->backend.enter();
  return decoder_->unmask(ids, engine->shift(options), decoding);
}

}  // namespace libfocus
