// Read what users bring as the upright RGB picture that they see.

#pragma once

#include "formats/files.h"
#include "images/image.h"

namespace libfocus {

Image read_image(const fs::path& path);

}  // namespace libfocus
