// The decoder pipeline, for one sequence at a time. The choice of tokens is in the sampler's graph.

#pragma once

#include "pipelines/schedule.h"
#include "pipelines/workspace.h"

namespace libfocus {

struct Decoding {
  Decoding(const DecoderModel& model, const focus_decode_options& options, bool stop_at_end);

  int32_t steps, block, refresh;
  double temperature, guidance, threshold;
  uint64_t seed;
  bool stop;
};

class Decoder {
 public:
  Decoder(const DecoderModel& model, const Backend& backend, void* stream);

  // Gives the codes in row order.
  Ids tokenize(const std::vector<uint8_t>& pixels, Size size);
  Ids unmask(Ids ids, const std::vector<float>& shift, const Decoding& decoding);

  // The parts of a step. `start` writes the decoder's inputs, and `commit` runs the sampler.
  DecoderSizes start(const Ids& ids, const Ids& answer, const Ids& rows,
                     const std::vector<float>& shift, const Decoding& decoding);
  void forward(const DecoderSizes& sizes);
  void commit(const DecoderSizes& sizes, int32_t count);

  Workspace workspace;

 private:
  Ids fill(const DecoderSizes& whole, const Block& block, uint32_t number, int32_t prompt_length,
           const Decoding& decoding);
  void swap_cache(int32_t start);
  void require_finite(const Port& tensor);

  const DecoderModel& model_;
  const Backend& backend_;
};

// Refuses a sequence that the engine cannot hold.
void check_length(const DecoderModel& model, size_t length);
Ids mask_positions(const DecoderModel& model, const Ids& ids);
bool ends_answer(const DecoderModel& model, int32_t id);

}  // namespace libfocus
