// focus.h for C++17: handles free themselves, errors are thrown, and results own their memory.

#ifndef FOCUS_HPP
#define FOCUS_HPP

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "focus.h"

namespace focus {

class Error : public std::runtime_error {
 public:
  explicit Error(const focus_error* error)
      : std::runtime_error(focus_error_message(error)), kind(focus_error_kind(error)) {}
  int32_t kind;
};

struct Free {
  void operator()(focus_error* error) const { focus_error_free(error); }
  void operator()(focus_engine* engine) const { focus_engine_free(engine); }
  void operator()(focus_context* context) const { focus_context_free(context); }
  void operator()(focus_image* image) const { focus_image_free(image); }
  void operator()(focus_pieces* pieces) const { focus_pieces_free(pieces); }
};

inline void check(focus_error* error) {
  const std::unique_ptr<focus_error, Free> owned(error);
  if (owned) throw Error(error);
}

struct LoadOptions : focus_load_options {
  LoadOptions() : focus_load_options(focus_default_load_options()) {}
};

struct EncodeOptions : focus_encode_options {
  EncodeOptions() : focus_encode_options(focus_default_encode_options()) {}
  explicit EncodeOptions(double share_to_hide) : EncodeOptions() {
    has_ratio = true;
    ratio = share_to_hide;
  }
};

struct DecodeOptions : focus_decode_options {
  DecodeOptions() : focus_decode_options(focus_default_decode_options()) {}
};

struct Result {
  focus_sizes sizes;
  std::vector<float> embeddings;  // [sizes.image_tokens, sizes.width]
  std::vector<uint8_t> keep;      // [sizes.tiles, sizes.tokens]
};

struct Piece {
  int32_t kind;  // FOCUS_MARKUP, FOCUS_TEXT or FOCUS_EMBEDDINGS
  std::string text;
  size_t first, count;             // rows of the result's embeddings
  std::vector<int32_t> positions;  // [planes, count], from 0 at the piece's start
  size_t planes, extent;
};

class Image {
 public:
  explicit Image(const std::string& path) {
    focus_image* image;
    check(focus_image_read(path.c_str(), &image));
    image_.reset(image, Free());
  }
  const focus_frame& frame() const { return *focus_image_frame(image_.get()); }

 private:
  std::shared_ptr<focus_image> image_;
};

// Copies share one loaded folder.
class Engine {
 public:
  explicit Engine(const std::string& folder, const LoadOptions& options = {}) {
    focus_engine* engine;
    check(focus_engine_load(folder.c_str(), &options, &engine));
    engine_.reset(engine, Free());
  }
  const focus_engine* get() const { return engine_.get(); }
  const focus_info& info() const { return *focus_engine_info(get()); }

  focus_sizes measure(const focus_frame& frame) const {
    focus_sizes sizes;
    check(focus_measure_frame(get(), frame.width, frame.height, &sizes));
    return sizes;
  }
  focus_sizes measure(const focus_tiles& tiles) const {
    focus_sizes sizes;
    check(focus_measure_tiles(get(), &tiles, &sizes));
    return sizes;
  }
  std::vector<uint8_t> prepare(const focus_frame& frame) const {
    std::vector<uint8_t> pixels(measure(frame).pixel_bytes);
    check(focus_prepare(get(), &frame, pixels.data(), pixels.size()));
    return pixels;
  }

  // The text and embeddings that the language model expects, in order.
  std::vector<Piece> pieces(const focus_sizes& sizes, std::string_view question) const {
    focus_pieces* made;
    check(focus_pieces_create(get(), &sizes, question.data(), question.size(), &made));
    const std::unique_ptr<focus_pieces, Free> owned(made);
    std::vector<Piece> all;
    while (const focus_piece* piece = focus_pieces_at(made, all.size())) {
      const int32_t* positions = piece->positions;
      all.push_back({piece->kind, std::string(piece->text, piece->length), piece->first,
                     piece->count,
                     std::vector<int32_t>(positions, positions + piece->planes * piece->count),
                     piece->planes, piece->extent});
    }
    return all;
  }

 private:
  std::shared_ptr<focus_engine> engine_;
};

class Context {
 public:
  explicit Context(const Engine& engine, void* stream = nullptr) : engine_(engine) {
    focus_context* context;
    check(focus_context_create(engine.get(), stream, &context));
    context_.reset(context);
  }
  focus_context* get() const { return context_.get(); }

  // `input` is a focus_frame or focus_tiles.
  template <class Input>
  Result encode(const Input& input, const EncodeOptions& options = {}) {
    const focus_sizes sizes = engine_.measure(input);
    Result result{sizes, std::vector<float>(sizes.image_tokens * sizes.width),
                  std::vector<uint8_t>(sizes.tiles * sizes.tokens)};
    const focus_buffer keep{result.keep.data(), result.keep.size(), FOCUS_HOST};
    const size_t bytes = result.embeddings.size() * sizeof(float);
    encode(input, {result.embeddings.data(), bytes, FOCUS_HOST}, &keep, options);
    return result;
  }
  void encode(const focus_frame& frame, const focus_buffer& embeddings, const focus_buffer* keep,
              const EncodeOptions& options = {}) {
    check(focus_encode_frame(get(), &frame, &options, &embeddings, keep));
  }
  void encode(const focus_tiles& tiles, const focus_buffer& embeddings, const focus_buffer* keep,
              const EncodeOptions& options = {}) {
    check(focus_encode_tiles(get(), &tiles, &options, &embeddings, keep));
  }

  std::vector<int32_t> generate(const focus_frame& frame, const std::vector<int32_t>& question,
                                size_t length = 128, const DecodeOptions& options = {}) {
    std::vector<int32_t> answer(length);
    check(focus_generate(get(), &frame, question.data(), question.size(), &options, answer.data(),
                         answer.size(), &length));
    answer.resize(length);
    return answer;
  }
  std::vector<int32_t> unmask(std::vector<int32_t> ids, const DecodeOptions& options = {}) {
    check(focus_unmask(get(), ids.data(), ids.size(), &options));
    return ids;
  }

 private:
  Engine engine_;
  std::unique_ptr<focus_context, Free> context_;
};

inline void build(const std::string& folder, size_t memory_limit = 0) {
  check(focus_build(folder.c_str(), memory_limit));
}

}  // namespace focus

#endif
