// The pieces that an encoder's prompt layout makes of an image's embeddings and a question.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

// As focus_piece, and owns its memory.
struct Piece {
  int32_t kind;
  std::string text;
  size_t first = 0, count = 0, extent = 0;
  std::vector<int32_t> positions = {};
};

std::vector<Piece> lay_out(const EncoderModel& model, const focus_sizes& sizes,
                           std::string_view question);

}  // namespace libfocus
