// Open an engine folder and check its files.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

// An engine folder whose files match its manifest.
struct Folder {
  fs::path path;
  Manifest manifest;
};

Folder open_folder(const fs::path& path);

}  // namespace libfocus
