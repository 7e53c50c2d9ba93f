#include "pipelines/pieces.h"

#include <algorithm>
#include <numeric>

#include "pipelines/encoder.h"
#include "pipelines/question.h"

namespace libfocus {
namespace {

// A caller can write any sizes, and those of a batch of images have no layout.
focus_sizes of_one_image(const EncoderModel& model, const focus_sizes& sizes) {
  const Grid grid{sizes.rows, sizes.columns};
  check_image_size({grid.columns * model.square_size(), grid.rows * model.square_size()});
  const int64_t squares = grid.rows * grid.columns;
  const size_t tiles = model.any_size || squares == 1 ? 1 : squares + 1;
  const focus_sizes measured = measure_tiles(model, sizes.pixel_bytes, grid);
  if (measured.tiles != tiles || measured.image_tokens != sizes.image_tokens)
    throw BadArgument("`sizes` has ", sizes.image_tokens, " embeddings of ", measured.tiles,
                      " tiles, which is not what this folder makes of one image with a grid of ",
                      grid.rows, " x ", grid.columns, ". Use focus_measure_frame.");
  return measured;
}

Piece run_in_line(size_t first, size_t count) {
  Piece run{FOCUS_EMBEDDINGS, {}, first, count, count, std::vector<int32_t>(count)};
  std::iota(run.positions.begin(), run.positions.end(), 0);
  return run;
}

Piece run_in_grid(size_t rows, size_t columns) {
  const size_t count = rows * columns;
  Piece run{FOCUS_EMBEDDINGS, {}, 0, count, std::max(rows, columns)};
  run.positions.resize(3 * count);  // a still image has one time
  for (size_t n = 0; n < count; ++n) {
    run.positions[count + n] = int32_t(n / columns);
    run.positions[2 * count + n] = int32_t(n % columns);
  }
  return run;
}

std::string filled(std::string mark, std::string_view blank, size_t number) {
  for (size_t place = 0; (place = mark.find(blank, place)) != mark.npos;)
    mark.replace(place, blank.size(), std::to_string(number));
  return mark;
}

std::string marks_before(size_t tile, const TileMarks& marks, const focus_sizes& sizes) {
  if (sizes.tiles == 1) return marks.alone;
  const size_t row = tile / sizes.columns, column = tile % sizes.columns;
  return (row && !column ? marks.row_end : "") +
         (tile + 1 == sizes.tiles
              ? marks.overview
              : filled(filled(marks.tile, "{row}", row + 1), "{column}", column + 1));
}

}  // namespace

std::vector<Piece> lay_out(const EncoderModel& model, const focus_sizes& given,
                           std::string_view question) {
  if (!model.layout)
    throw BadArgument(
        "This folder has no prompt layout. Export it again, from a checkpoint that has its "
        "tokenizer and chat template.");
  const EncoderLayout& layout = *model.layout;
  const focus_sizes sizes = of_one_image(model, given);
  const std::string asked = in_its_place(question, layout.question);

  std::vector<Piece> pieces;
  const auto add_text = [&](int32_t kind, const std::string& words) {
    if (!words.empty()) pieces.push_back({kind, words});
  };
  const size_t runs = layout.tiles ? sizes.tiles : 1, each = sizes.image_tokens / runs;
  for (size_t n = 0; n < runs; ++n) {
    add_text(FOCUS_MARKUP, (n ? "" : layout.opening) +
                               (layout.tiles ? marks_before(n, *layout.tiles, sizes) : ""));
    pieces.push_back(layout.merge
                         ? run_in_grid(sizes.rows / *layout.merge, sizes.columns / *layout.merge)
                         : run_in_line(n * each, each));
  }
  add_text(FOCUS_MARKUP, layout.image_end);
  add_text(FOCUS_TEXT, asked);
  add_text(FOCUS_MARKUP, layout.closing);
  return pieces;
}

}  // namespace libfocus
