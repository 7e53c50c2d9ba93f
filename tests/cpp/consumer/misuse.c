/* Usage: misuse ENCODER DECODER IMAGE. From C: each bad argument gives an error that names it. */

#include <focus.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static int faults;

static void expect(focus_error* error, const char* words, int line) {
  const bool as_expected = words ? focus_error_kind(error) == FOCUS_BAD_ARGUMENT &&
                                       strstr(focus_error_message(error), words)
                                 : !error;
  if (!as_expected) faults += printf("line %d gave \"%s\"\n", line, focus_error_message(error));
  focus_error_free(error);
}

#define WORKS(call) expect(call, NULL, __LINE__)
#define REFUSES(call, words) expect(call, words, __LINE__)
/* With one field of a struct changed for that call. */
#define REFUSES_WITH(field, value, call, words) \
  do {                                          \
    char earlier[sizeof(field)];                \
    memcpy(earlier, &field, sizeof earlier);    \
    field = value;                              \
    REFUSES(call, words);                       \
    memcpy(&field, earlier, sizeof earlier);    \
  } while (0)

static void misuse_loading(const char* folder) {
  focus_engine* engine = (focus_engine*)&faults;
  focus_image* image;
  focus_context* context;
  focus_load_options options = focus_default_load_options();
  REFUSES(focus_engine_load(NULL, NULL, &engine), "`folder` is null");
  faults += engine != NULL;
  REFUSES(focus_engine_load(folder, NULL, NULL), "`engine` is null");
  REFUSES_WITH(options.size, 0, focus_engine_load(folder, &options, &engine), "size of 0");
  REFUSES_WITH(options.size, 4096, focus_engine_load(folder, &options, &engine),
               "as new as its header");
  REFUSES_WITH(options.threads, -1, focus_engine_load(folder, &options, &engine), "`threads`");
  REFUSES_WITH(options.backend, "tpu", focus_engine_load(folder, &options, &engine),
               "no backend 'tpu'");
  REFUSES(focus_context_create(NULL, NULL, &context), "`engine` is null");
  REFUSES(focus_image_read(NULL, &image), "`path` is null");
  REFUSES(focus_image_read(folder, NULL), "`image` is null");
  REFUSES(focus_build(NULL, 0), "`folder` is null");
  faults += focus_engine_info(NULL) || focus_image_frame(NULL);
  focus_engine_free(NULL);
  focus_context_free(NULL);
  focus_image_free(NULL);
}

static void misuse_pieces(const focus_engine* engine, focus_frame frame) {
  focus_sizes sizes;
  focus_pieces* pieces = (focus_pieces*)&faults;
  WORKS(focus_measure_frame(engine, frame.width, frame.height, &sizes));

#define PIECES focus_pieces_create(engine, &sizes, "Why?", 4, &pieces)
  REFUSES(focus_pieces_create(NULL, &sizes, "", 0, &pieces), "`engine` is null");
  faults += pieces != NULL;
  REFUSES(focus_pieces_create(engine, NULL, "", 0, &pieces), "`sizes` is null");
  REFUSES(focus_pieces_create(engine, &sizes, NULL, 1, &pieces), "`question` is null");
  REFUSES(focus_pieces_create(engine, &sizes, "", 0, NULL), "`pieces` is null");
  REFUSES(focus_pieces_create(engine, &sizes, "a\xC3\xA9", 2, &pieces), "not UTF-8 at byte 1");
  REFUSES_WITH(sizes.rows, 0, PIECES, "An image has sides");
  REFUSES_WITH(sizes.rows, INT32_MIN, PIECES, "An image has sides");
  REFUSES_WITH(sizes.columns, INT32_MAX, PIECES, "An image has sides");
  REFUSES_WITH(sizes.rows, sizes.rows + 1, PIECES, "multiples of 2");
  REFUSES_WITH(sizes.pixel_bytes, SIZE_MAX, PIECES, "and must be");
  REFUSES_WITH(sizes.image_tokens, SIZE_MAX, PIECES, "one image");
  faults += focus_pieces_at(NULL, 0) != NULL;
  focus_pieces_free(NULL);

  WORKS(focus_pieces_create(engine, &sizes, NULL, 0, &pieces));
  const focus_piece* first = focus_pieces_at(pieces, 0);
  faults += strlen(first->text) != first->length || focus_pieces_at(pieces, SIZE_MAX);
  focus_pieces_free(pieces);
}

static void misuse_encoder(const focus_engine* engine, focus_context* context, focus_frame frame) {
  focus_sizes sizes;
  focus_context* other;
  REFUSES(focus_context_create(engine, NULL, NULL), "`context` is null");
  REFUSES(focus_context_create(engine, &sizes, &other), "A stream needs a GPU");
  REFUSES(focus_measure_frame(NULL, 9, 9, &sizes), "`engine` is null");
  REFUSES(focus_measure_frame(engine, 9, 9, NULL), "`sizes` is null");
  REFUSES(focus_measure_frame(engine, 0, 9, &sizes), "not 0 x 9");
  REFUSES(focus_measure_frame(engine, INT32_MAX, INT32_MAX, &sizes), "268 megapixels");
  WORKS(focus_measure_frame(engine, frame.width, frame.height, &sizes));

  const size_t bytes = sizes.image_tokens * sizes.width * sizeof(float),
               flags = sizes.tiles * sizes.tokens;
  focus_buffer out = {malloc(bytes), bytes, FOCUS_HOST}, keep = {malloc(flags), flags, FOCUS_HOST};
  uint8_t* pixels = malloc(sizes.pixel_bytes);
  focus_tiles tiles = {pixels, sizes.pixel_bytes, FOCUS_HOST, sizes.rows, sizes.columns};
  focus_encode_options options = focus_default_encode_options();
  REFUSES(focus_prepare(NULL, &frame, pixels, tiles.size), "`engine` is null");
  REFUSES(focus_prepare(engine, NULL, pixels, tiles.size), "`frame` is null");
  REFUSES(focus_prepare(engine, &frame, NULL, tiles.size), "`pixels` is null");
  REFUSES(focus_prepare(engine, &frame, pixels, tiles.size - 1), "`pixels` needs");
  WORKS(focus_prepare(engine, &frame, pixels, tiles.size));

#define FRAME focus_encode_frame(context, &frame, &options, &out, &keep)
  REFUSES(focus_encode_frame(NULL, &frame, NULL, &out, NULL), "`context` is null");
  REFUSES(focus_encode_frame(context, NULL, NULL, &out, NULL), "`frame` is null");
  REFUSES(focus_encode_frame(context, &frame, NULL, NULL, NULL), "`embeddings` is null");
  REFUSES_WITH(frame.data, NULL, FRAME, "`frame.data` is null");
  REFUSES_WITH(frame.size, frame.size - 1, FRAME, "do not hold");
  REFUSES_WITH(frame.size, 0, FRAME, "do not hold");
  REFUSES_WITH(frame.stride, frame.stride - 1, FRAME, "do not hold");
  REFUSES_WITH(frame.stride, 0, FRAME, "do not hold");
  REFUSES_WITH(frame.stride, SIZE_MAX, FRAME, "do not hold");
  REFUSES_WITH(frame.height, frame.height + 1, FRAME, "do not hold");
  REFUSES_WITH(frame.width, -1, FRAME, "not -1 x");
  REFUSES_WITH(frame.order, 2, FRAME, "FOCUS_RGB or FOCUS_BGR");
  REFUSES_WITH(out.data, NULL, FRAME, "`embeddings` needs");
  REFUSES_WITH(out.size, bytes - 1, FRAME, "`embeddings` needs");
  REFUSES_WITH(out.memory, 7, FRAME, "FOCUS_HOST or FOCUS_DEVICE");
  REFUSES_WITH(out.memory, FOCUS_DEVICE, FRAME, "needs a GPU backend");
  REFUSES_WITH(keep.size, flags - 1, FRAME, "`keep` needs");
  REFUSES_WITH(options.size, 1, FRAME, "size of 1");
  REFUSES_WITH(options.strategy, "best", FRAME, "no strategy 'best'");
  REFUSES_WITH(options.strategy, "value-mean", FRAME, "fixed at export");
  options.has_ratio = true;
  options.ratio = 0.5;
  REFUSES_WITH(options.strategy, "none", FRAME, "hides nothing");
  REFUSES_WITH(options.ratio, 1.5, FRAME, "from 0 to 1");
  REFUSES_WITH(options.ratio, NAN, FRAME, "from 0 to 1");

#define TILES focus_encode_tiles(context, &tiles, &options, &out, &keep)
  REFUSES(focus_measure_tiles(engine, NULL, &sizes), "`tiles` is null");
  REFUSES(focus_encode_tiles(context, NULL, NULL, &out, NULL), "`tiles` is null");
  REFUSES_WITH(tiles.data, NULL, TILES, "`tiles` needs");
  REFUSES_WITH(tiles.size, 0, TILES, "size is 0");
  REFUSES_WITH(tiles.size, tiles.size - 1, TILES, "and must be");
  REFUSES_WITH(tiles.memory, FOCUS_DEVICE, TILES, "needs a GPU backend");
  REFUSES_WITH(tiles.rows, -2, TILES, "This one is -2 x");
  REFUSES_WITH(tiles.rows, tiles.rows + 1, TILES, "multiples of 2");
  REFUSES_WITH(tiles.rows, tiles.rows + 2, TILES, "and must be");
  REFUSES_WITH(tiles.rows, 1 << 30, TILES, "and up to");
  REFUSES(focus_unmask(context, &frame.width, 1, NULL), "holds an encoder");
  misuse_pieces(engine, frame);

  WORKS(FRAME);
  WORKS(focus_encode_tiles(context, &tiles, NULL, &out, NULL));
  free(out.data), free(keep.data), free(pixels);
}

static void misuse_decoder(const focus_engine* engine, focus_context* context, focus_frame frame) {
  const int32_t mask = focus_engine_info(engine)->mask_id;
  int32_t ids[] = {5, mask, mask}, answer[2000];
  size_t used;
  focus_sizes sizes = {0};
  focus_pieces* pieces;
  focus_buffer out = {answer, sizeof answer, FOCUS_HOST};
  focus_decode_options options = focus_default_decode_options();
  REFUSES(focus_encode_frame(context, &frame, NULL, &out, NULL), "holds a decoder");
  REFUSES(focus_pieces_create(engine, &sizes, "", 0, &pieces), "holds a decoder");
  REFUSES(focus_generate(NULL, &frame, ids, 1, NULL, answer, 2, &used), "`context` is null");
  REFUSES(focus_generate(context, NULL, ids, 1, NULL, answer, 2, &used), "about an image");
  REFUSES(focus_generate(context, &frame, NULL, 1, NULL, answer, 2, &used), "`question` is null");
  REFUSES(focus_generate(context, &frame, ids, 2, NULL, answer, 2, &used), "the mask's id");
  REFUSES(focus_generate(context, &frame, ids, SIZE_MAX, NULL, answer, 2, &used), "--max-length");
  REFUSES(focus_generate(context, &frame, ids, 1, NULL, NULL, 2, &used), "`answer` is null");
  REFUSES(focus_generate(context, &frame, ids, 1, NULL, answer, 0, &used), "takes 0 tokens");
  REFUSES(focus_generate(context, &frame, ids, 1, NULL, answer, SIZE_MAX, &used), "--max-length");
  REFUSES(focus_generate(context, &frame, ids, 1, NULL, answer, 2, NULL), "`used` is null");
  REFUSES_WITH(options.block, 2000,
               focus_generate(context, &frame, ids, 1, &options, answer, 2000, &used),
               "A block holds up to");

#define UNMASK focus_unmask(context, ids, 3, &options)
  REFUSES(focus_unmask(NULL, ids, 3, NULL), "`context` is null");
  REFUSES(focus_unmask(context, NULL, 3, NULL), "`ids` is null");
  REFUSES(focus_unmask(context, ids, 0, NULL), "takes 0 tokens");
  REFUSES_WITH(ids[0], -1, UNMASK, "Token ids");
  REFUSES_WITH(ids[0], INT32_MAX, UNMASK, "Token ids");
  REFUSES_WITH(options.steps, -1, UNMASK, "`steps`");
  REFUSES_WITH(options.block, 0, UNMASK, "`block`");
  REFUSES_WITH(options.temperature, NAN, UNMASK, "temperature");
  REFUSES_WITH(options.guidance, -1, UNMASK, "guidance");
  options.strength = 1;
  REFUSES_WITH(options.has_strength, true, UNMASK, "there is no bundle");
  faults += ids[1] != mask;

  options.steps = options.block = INT32_MAX;
  WORKS(UNMASK);
  faults += ids[1] == mask;
  WORKS(focus_generate(context, &frame, NULL, 0, NULL, answer, 2, &used));
}

int main(int count, char** arguments) {
  focus_image* image;
  if (count != 4) return 2;
  WORKS(focus_image_read(arguments[3], &image));
  misuse_loading(arguments[1]);
  for (int n = 1; n <= 2; ++n) {
    focus_engine* engine;
    focus_context* context;
    focus_load_options options = focus_default_load_options();
    options.backend = "onnxruntime";
    WORKS(focus_engine_load(arguments[n], &options, &engine));
    WORKS(focus_context_create(engine, NULL, &context));
    (n == 1 ? misuse_encoder : misuse_decoder)(engine, context, *focus_image_frame(image));
    focus_engine_free(engine);
    focus_context_free(context);
  }
  focus_image_free(image);
  return faults != 0;
}
