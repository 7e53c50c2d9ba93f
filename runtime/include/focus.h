/* libfocus: run a focus-export engine folder. docs/cpp.md is the manual.
 *
 * A function that can fail returns NULL, or an error that the caller frees. Nothing throws.
 * No argument is kept after a call, except a context's stream. Every `free` accepts NULL, and
 * handles may be freed in any order.
 *
 * Options may be NULL for the defaults. Otherwise start from their `default` function, which
 * records the size that the program was built with, so that later releases can add fields.
 */

#ifndef FOCUS_H
#define FOCUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct focus_error focus_error;
typedef struct focus_engine focus_engine;   /* a loaded folder, which threads share */
typedef struct focus_context focus_context; /* one thread's buffers and stream */
typedef struct focus_image focus_image;     /* a decoded file */
typedef struct focus_pieces focus_pieces;   /* a prompt for an encoder's language model */

/* Errors */

enum {
  FOCUS_BAD_ARGUMENT = 1,
  FOCUS_BAD_FILE = 2,    /* missing, damaged, too new, or made for something else */
  FOCUS_UNAVAILABLE = 3, /* this machine or build lacks a library, device or precision */
  FOCUS_MISMATCH = 4,    /* the probe failed, or a result is not finite */
  FOCUS_FAILURE = 5      /* a backend or the system failed, or memory ran out */
};

int32_t focus_error_kind(const focus_error* error);
const char* focus_error_message(const focus_error* error); /* lasts as long as the error */
void focus_error_free(focus_error* error);

/* Engines and contexts */

typedef struct focus_load_options {
  size_t size;
  const char* backend; /* auto (NULL), tensorrt, cuda, cpu, openvino or onnxruntime */
  const char* bundle;  /* a file to use in place of the folder's own */
  int32_t threads;     /* the most that one call computes on; 0 for all cores */
  void (*warn)(const char* message, void* data); /* called during the load; NULL for stderr */
  void* warn_data;
} focus_load_options;

/* It belongs to its engine. Later releases may add fields at the end. */
typedef struct focus_info {
  const char* backend;  /* library, device and precision */
  const char* manifest; /* the folder's, as JSON */
  bool on_gpu;
  bool is_decoder;
  /* A decoder's. */
  bool calibrated;
  bool trim_question;
  const char* before_question; /* tokenize these two together with the question */
  const char* after_question;
  int32_t mask_id;
  /* An encoder's: whether the tokenizer's start token, if it has the habit, precedes the pieces. */
  bool add_start;
} focus_info;

/* Checks the files, and proves the engine on this backend and the thread's current GPU. */
focus_error* focus_engine_load(const char* folder, const focus_load_options* options,
                               focus_engine** engine);
const focus_info* focus_engine_info(const focus_engine* engine);
void focus_engine_free(focus_engine* engine);

/* `stream` is a cudaStream_t that outlives the context, or NULL for a stream of its own. A call
 * follows the stream's earlier work, and has finished when it returns. */
focus_error* focus_context_create(const focus_engine* engine, void* stream,
                                  focus_context** context);
void focus_context_free(focus_context* context);

/* Adds TensorRT engines for the current GPU to a folder. A `memory_limit` of 0 is TensorRT's. */
focus_error* focus_build(const char* folder, size_t memory_limit);

/* Images */

enum { FOCUS_RGB = 0, FOCUS_BGR = 1 };
enum { FOCUS_HOST = 0, FOCUS_DEVICE = 1 };

/* Three bytes a pixel, in the host's memory. */
typedef struct focus_frame {
  const uint8_t* data;
  size_t size;   /* of `data`, in bytes */
  size_t stride; /* bytes from one row to the next */
  int32_t width, height;
  int32_t order; /* FOCUS_RGB or FOCUS_BGR */
} focus_frame;

/* What focus_prepare gives: RGB [tiles, side, side, 3]. For an encoder of any size, such as Qwen's,
 * they are one image's patches in row order. */
typedef struct focus_tiles {
  const uint8_t* data;
  size_t size;
  int32_t memory; /* FOCUS_HOST or FOCUS_DEVICE */
  int32_t rows, columns;
} focus_tiles;

typedef struct focus_sizes {
  int32_t rows, columns; /* of tiles, of Qwen's patches, or of a decoder's pixels */
  size_t pixel_bytes;
  size_t tiles, tokens;       /* the mask is uint8 [tiles, tokens], CLS first */
  size_t image_tokens, width; /* the embeddings are float [image_tokens, width] */
} focus_sizes;

/* JPEG, PNG or WebP, upright and on white. The frame lasts as long as the image. */
focus_error* focus_image_read(const char* path, focus_image** image);
const focus_frame* focus_image_frame(const focus_image* image);
void focus_image_free(focus_image* image);

/* The sizes of what an input will give. No pixel is read. */
focus_error* focus_measure_frame(const focus_engine* engine, int32_t width, int32_t height,
                                 focus_sizes* sizes);
focus_error* focus_measure_tiles(const focus_engine* engine, const focus_tiles* tiles,
                                 focus_sizes* sizes);

/* Writes the pixels that the model sees. */
focus_error* focus_prepare(const focus_engine* engine, const focus_frame* frame, uint8_t* pixels,
                           size_t size);

/* Encoders */

typedef struct focus_encode_options {
  size_t size;
  bool has_ratio;
  double ratio;         /* the share of tokens to hide: 0 gives the unmodified model */
  const char* strategy; /* dpp, topk, value-mean or none; NULL for the recipe's */
} focus_encode_options;

/* The caller's memory for a result. It may be larger than needed. */
typedef struct focus_buffer {
  void* data;
  size_t size;    /* in bytes */
  int32_t memory; /* FOCUS_HOST or FOCUS_DEVICE */
} focus_buffer;

/* `keep` may be NULL. */
focus_error* focus_encode_frame(focus_context* context, const focus_frame* frame,
                                const focus_encode_options* options, const focus_buffer* embeddings,
                                const focus_buffer* keep);
focus_error* focus_encode_tiles(focus_context* context, const focus_tiles* tiles,
                                const focus_encode_options* options, const focus_buffer* embeddings,
                                const focus_buffer* keep);

/* Prompts for an encoder's language model */

enum {
  FOCUS_MARKUP = 0, /* text whose special tokens count */
  FOCUS_TEXT = 1,   /* text in which a special token stays text */
  FOCUS_EMBEDDINGS = 2
};

/* Later releases may add fields at the end. */
typedef struct focus_piece {
  int32_t kind;
  const char* text; /* UTF-8, and a zero byte after it */
  size_t length;
  /* The rest are for embeddings. */
  size_t first, count;      /* rows of the result's */
  const int32_t* positions; /* [planes, count], from 0 at the piece's start */
  size_t planes;            /* 1, or 3 for time, row and column */
  size_t extent;            /* how far the position moves on */
} focus_piece;

/* `sizes` are one image's, which need not be encoded yet. `question` is `length` bytes of UTF-8. */
focus_error* focus_pieces_create(const focus_engine* engine, const focus_sizes* sizes,
                                 const char* question, size_t length, focus_pieces** pieces);
/* In the prompt's order, and NULL after the last. A piece lasts as long as `pieces`. */
const focus_piece* focus_pieces_at(const focus_pieces* pieces, size_t index);
void focus_pieces_free(focus_pieces* pieces);

/* Decoders */

typedef struct focus_decode_options {
  size_t size;
  int32_t steps; /* 0 for 64, or for half the masks if that is more */
  int32_t block;
  double temperature, guidance;
  bool has_seed;
  uint64_t seed;
  bool has_strength;
  double strength; /* in place of the bundle's: 0 gives the unmodified model */
  bool ignore_end; /* focus_generate fills the whole answer */
  /* These two are faster, and change the answer. 1 is exact decoding. */
  int32_t refresh;  /* the prompt is computed at every so many steps, and cached in between */
  double threshold; /* a step also commits every token that is likelier than this */
} focus_decode_options;

/* Answers in up to `length` ids. `used` is how many come before the first that ends the answer.
 * `frame` is NULL only for a model with no image tokenizer. */
focus_error* focus_generate(focus_context* context, const focus_frame* frame,
                            const int32_t* question, size_t question_length,
                            const focus_decode_options* options, int32_t* answer, size_t length,
                            size_t* used);

/* Fills every mask of a sequence in place. On an error it is left as it was. */
focus_error* focus_unmask(focus_context* context, int32_t* ids, size_t length,
                          const focus_decode_options* options);

#pragma GCC visibility pop

/* Defaults */

static inline focus_load_options focus_default_load_options(void) {
  focus_load_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  return options;
}

static inline focus_encode_options focus_default_encode_options(void) {
  focus_encode_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  return options;
}

static inline focus_decode_options focus_default_decode_options(void) {
  focus_decode_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.block = 128;
  options.refresh = 1;
  options.threshold = 1;
  return options;
}

#ifdef __cplusplus
}
#endif

#endif
