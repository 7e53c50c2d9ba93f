// Which tensors each graph takes and gives. docs/engine-folder.md says what each means.

#pragma once

#include "backends/tensorrt.h"
#include "images/tiling.h"

namespace libfocus {

struct Ports {
  std::string graph;
  std::vector<Port> inputs, outputs;

  bool operator==(const Ports& other) const {
    return inputs == other.inputs && outputs == other.outputs;
  }
};

// The axes that change from run to run.
struct EncoderSizes {
  int64_t tiles, tokens, kept, windows;
};

struct DecoderSizes {
  int64_t length, rows, copies = 1, batch = 1;
  // The positions that a step computes, takes from the cache, and gives for it.
  int64_t fresh = length, cached = 1, record = 1;
};

EncoderSizes largest_sizes(const EncoderModel& model);
int64_t window_count(const EncoderModel& model, Grid grid);

Ports stage1_ports(const Manifest& manifest, const EncoderSizes& sizes);
Ports stage2_ports(const Manifest& manifest, const EncoderSizes& sizes);
// The input for each layer's keys and then its values, and the output that fills it.
std::vector<std::pair<Port, Port>> cache_ports(const DecoderModel& model,
                                               const DecoderSizes& sizes);
Ports decoder_ports(const DecoderModel& model, const DecoderSizes& sizes);
Ports sampler_ports(const DecoderModel& model, const DecoderSizes& sizes);
Ports image_tokenizer_ports(const ImageTokenizer& model, Size image);

// The Python runtime's too, so that either host can use the other's engines.
Profile profile_of(const Manifest& manifest, const std::string& graph);

}  // namespace libfocus
