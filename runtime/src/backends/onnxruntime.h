// ONNX Runtime: its CPU provider runs everywhere, and its CUDA provider needs no engines.

#pragma once

#include "backends/backend.h"

namespace libfocus {

Backend load_onnxruntime_cpu(const Folder& folder, int threads);
Backend load_onnxruntime_cuda(const Folder& folder, int threads);

// Under any CPU backend, selection and the sampler run here, in fp32.
std::shared_ptr<Graph> open_onnxruntime_graph(const Folder& folder, const std::string& name,
                                              int threads);

}  // namespace libfocus
