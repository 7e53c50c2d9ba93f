// An input with the source model's results, run when a folder first meets a backend and device.

#pragma once

#include "backends/backend.h"

namespace libfocus {

// Gives the backend back if it passes, now or in an earlier load.
Backend proven(const Folder& folder, Backend backend);

}  // namespace libfocus
