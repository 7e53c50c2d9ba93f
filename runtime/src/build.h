// Build TensorRT engines from an engine folder's graphs, and add them to the folder.

#pragma once

#include "formats/files.h"

namespace libfocus {

// For this machine's GPU, replacing only an earlier build for the same one. The manifest changes
// last, once the engines are written and have passed the probe.
void build_engines(const fs::path& folder, size_t memory_limit);

}  // namespace libfocus
