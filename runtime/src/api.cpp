// focus.h: checks the arguments, and keeps every exception on this side.

#include <cxxabi.h>

#include "build.h"
#include "engine.h"
#include "images/reading.h"
#include "pipelines/pieces.h"

using namespace libfocus;

struct focus_error {
  int32_t kind;
  std::string message;
};

struct focus_engine {
  std::shared_ptr<const Engine> shared;  // with its contexts
};

struct focus_context : Context {
  using Context::Context;
};

struct focus_image {
  Image image;
  focus_frame frame;
};

struct focus_pieces {
  explicit focus_pieces(std::vector<Piece> made) : owned(std::move(made)) {
    for (const Piece& piece : owned)
      shown.push_back({piece.kind, piece.text.c_str(), piece.text.size(), piece.first, piece.count,
                       piece.positions.data(),
                       piece.count ? piece.positions.size() / piece.count : 0, piece.extent});
  }
  const std::vector<Piece> owned;
  std::vector<focus_piece> shown;
};

namespace {

focus_error out_of_memory{FOCUS_FAILURE, "Out of memory."};  // needs none itself

template <class Work>
focus_error* guarded(const Work& work) try {
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    return new focus_error{error.kind, error.what()};
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    return new focus_error{FOCUS_FAILURE, error.what()};
  } catch (const abi::__forced_unwind&) {
    throw;  // the host cancelled this thread, and to stop that would abort
  } catch (...) {
    return new focus_error{FOCUS_FAILURE, "A backend failed, and gave no reason."};
  }
} catch (const std::bad_alloc&) {
  return &out_of_memory;
}

template <class T>
T& given(T* argument, const char* name) {
  if (!argument) throw BadArgument("`", name, "` is null.");
  return *argument;
}

template <class Handle, class Make>
focus_error* create(Handle** result, const char* name, const Make& make) {
  return guarded([&] {
    given(result, name) = nullptr;
    *result = make();
  });
}

template <class Options>
Options or_default(const Options* options, Options (*defaults)()) {
  if (!options) return defaults();
  if (options->size != sizeof(Options))
    throw BadArgument(
        "The options have a size of ", options->size, ", not ", sizeof(Options),
        ". Start from their default function, and use a libfocus as new as its header.");
  return *options;
}

Frame frame_of(const focus_frame* argument) {
  const focus_frame& frame = given(argument, "frame");
  const Size size{frame.width, frame.height};
  check_image_size(size);
  if (frame.order != FOCUS_RGB && frame.order != FOCUS_BGR)
    throw BadArgument("A frame's order is FOCUS_RGB or FOCUS_BGR, not ", frame.order, ".");
  const size_t row = size.width * 3;
  if (frame.stride < row || frame.size < row ||
      (frame.size - row) / frame.stride < size_t(size.height - 1))
    throw BadArgument("A frame of ", size.width, " x ", size.height, " px has rows of ", row,
                      " bytes, which a stride of ", frame.stride, " and a size of ", frame.size,
                      " do not hold.");
  return {{&given(frame.data, "frame.data"), size, frame.stride, nullptr},
          frame.order == FOCUS_BGR};
}

Ids ids_of(const Context& context, const int32_t* ids, size_t length, const char* name) {
  check_length(context.engine->decoder(), length);
  return {&given(ids, name), ids + length};
}

}  // namespace

int32_t focus_error_kind(const focus_error* error) { return error ? error->kind : 0; }
const char* focus_error_message(const focus_error* error) {
  return error ? error->message.c_str() : "";
}
void focus_error_free(focus_error* error) {
  if (error != &out_of_memory) delete error;
}

focus_error* focus_engine_load(const char* folder, const focus_load_options* options,
                               focus_engine** engine) {
  return create(engine, "engine", [&] {
    const focus_load_options settings = or_default(options, focus_default_load_options);
    if (settings.threads < 0 || settings.threads > 1024)
      throw BadArgument("`threads` is 1 to 1024, or 0 for all cores, not ", settings.threads, ".");
    return new focus_engine{std::make_shared<Engine>(&given(folder, "folder"), settings)};
  });
}

const focus_info* focus_engine_info(const focus_engine* engine) {
  return engine ? &engine->shared->info : nullptr;
}
void focus_engine_free(focus_engine* engine) { delete engine; }

focus_error* focus_context_create(const focus_engine* engine, void* stream,
                                  focus_context** context) {
  return create(context, "context",
                [&] { return new focus_context(given(engine, "engine").shared, stream); });
}

void focus_context_free(focus_context* context) { delete context; }

focus_error* focus_build(const char* folder, size_t memory_limit) {
  return guarded([&] { build_engines(&given(folder, "folder"), memory_limit); });
}

focus_error* focus_image_read(const char* path, focus_image** result) {
  return create(result, "image", [&] {
    const Image image = read_image(&given(path, "path"));
    const auto [width, height] = image.size;
    return new focus_image{image,
                           {image.data, image.stride * height, image.stride, int32_t(width),
                            int32_t(height), FOCUS_RGB}};
  });
}

const focus_frame* focus_image_frame(const focus_image* image) {
  return image ? &image->frame : nullptr;
}
void focus_image_free(focus_image* image) { delete image; }

focus_error* focus_measure_frame(const focus_engine* engine, int32_t width, int32_t height,
                                 focus_sizes* sizes) {
  return guarded([&] {
    given(sizes, "sizes") = given(engine, "engine").shared->measure({width, height});
  });
}

focus_error* focus_measure_tiles(const focus_engine* engine, const focus_tiles* tiles,
                                 focus_sizes* sizes) {
  return guarded([&] {
    const size_t bytes = given(tiles, "tiles").size;
    given(sizes, "sizes") = measure_tiles(given(engine, "engine").shared->encoder(), bytes,
                                          {tiles->rows, tiles->columns});
  });
}

focus_error* focus_prepare(const focus_engine* engine, const focus_frame* frame, uint8_t* pixels,
                           size_t size) {
  return guarded([&] {
    const Engine& loaded = *given(engine, "engine").shared;
    const Frame input = frame_of(frame);
    const Tiling tiling(loaded.folder.manifest, input.image.size);
    if (size < tiling.bytes())
      throw BadArgument("`pixels` needs ", tiling.bytes(), " bytes, and has ", size, ".");
    tiling.cut(input, &given(pixels, "pixels"), loaded.threads);
  });
}

focus_error* focus_encode_frame(focus_context* context, const focus_frame* frame,
                                const focus_encode_options* options, const focus_buffer* embeddings,
                                const focus_buffer* keep) {
  return guarded([&] {
    given(context, "context")
        .encode(frame_of(frame), or_default(options, focus_default_encode_options),
                given(embeddings, "embeddings"), keep);
  });
}

focus_error* focus_encode_tiles(focus_context* context, const focus_tiles* tiles,
                                const focus_encode_options* options, const focus_buffer* embeddings,
                                const focus_buffer* keep) {
  return guarded([&] {
    given(context, "context")
        .encode(given(tiles, "tiles"), or_default(options, focus_default_encode_options),
                given(embeddings, "embeddings"), keep);
  });
}

focus_error* focus_pieces_create(const focus_engine* engine, const focus_sizes* sizes,
                                 const char* question, size_t length, focus_pieces** pieces) {
  return create(pieces, "pieces", [&] {
    const std::string_view asked(length ? &given(question, "question") : "", length);
    return new focus_pieces(
        lay_out(given(engine, "engine").shared->encoder(), given(sizes, "sizes"), asked));
  });
}

const focus_piece* focus_pieces_at(const focus_pieces* pieces, size_t index) {
  return pieces && index < pieces->shown.size() ? &pieces->shown[index] : nullptr;
}
void focus_pieces_free(focus_pieces* pieces) { delete pieces; }

focus_error* focus_generate(focus_context* context, const focus_frame* frame,
                            const int32_t* question, size_t question_length,
                            const focus_decode_options* options, int32_t* answer, size_t length,
                            size_t* used) {
  return guarded([&] {
    given(used, "used") = 0;
    given(answer, "answer");
    check_length(given(context, "context").engine->decoder(), length);
    const Ids asked =
        question_length ? ids_of(*context, question, question_length, "question") : Ids();
    const Ids ids = context->generate(frame ? std::optional(frame_of(frame)) : std::nullopt, asked,
                                      length, or_default(options, focus_default_decode_options));
    *used = std::copy(ids.begin(), ids.end(), answer) - answer;
  });
}

focus_error* focus_unmask(focus_context* context, int32_t* ids, size_t length,
                          const focus_decode_options* options) {
  return guarded([&] {
    const Ids masked = ids_of(given(context, "context"), ids, length, "ids");
    const Ids filled = context->unmask(masked, or_default(options, focus_default_decode_options));
    std::copy(filled.begin(), filled.end(), ids);
  });
}
