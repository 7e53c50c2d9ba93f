// OpenVINO: the fast default on x86 CPUs, in bf16 where the CPU has it.

#pragma once

#include "backends/backend.h"

namespace libfocus {

bool cpu_has_bf16();  // false without OpenVINO
Backend load_openvino(const Folder& folder, bool bf16, int threads);

}  // namespace libfocus
