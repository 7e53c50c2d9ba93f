// Choose a backend.

#pragma once

#include "backends/backend.h"

namespace libfocus {

// The first of the named backends that this machine has, once it has passed the probe.
Backend open_backend(const Folder& folder, const std::string& name, int threads, const Warn& warn);

}  // namespace libfocus
