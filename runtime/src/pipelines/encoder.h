// The encoder pipeline: tiles in, embeddings out.

#pragma once

#include "pipelines/masking.h"
#include "pipelines/workspace.h"

namespace libfocus {

// Refuses tiles that the encoder cannot take.
focus_sizes measure_tiles(const EncoderModel& model, size_t bytes, Grid grid);

// A run is an upload, stage 1, selection, stage 2, the downloads and one wait.
class Encoder {
 public:
  Encoder(const Manifest& manifest, const Backend& backend, void* stream);

  // `slots`, for one tile, replaces selection.
  void encode(const focus_tiles& tiles, const Masking& masking, const focus_buffer& embeddings,
              const focus_buffer* keep, const Ids* slots = nullptr);

 private:
  struct Batch {
    const uint8_t* pixels;
    Memory memory;
    Grid grid;
    int64_t tiles, tokens;
    char *embeddings, *keep;  // the latter may be null
  };

  void check(const focus_buffer& buffer, size_t bytes, const char* name) const;
  void run(const Batch& batch, const Masking& masking, const Ids* slots);
  void read_results(const Batch& batch, const Ports& stage2);

  const Manifest& manifest_;
  const EncoderModel& model_;
  const Backend& backend_;
  const int64_t max_batch_;
  std::vector<float> evidence_;  // finite only if the result is
  Workspace workspace_;
  // The last run's count and width, or zeros if it did not select.
  std::optional<std::pair<int64_t, int64_t>> last_selection_;
};

}  // namespace libfocus
