// Each format through its own library, to the levels that Pillow gives.

#pragma once

#include <string_view>

#include "images/image.h"

namespace libfocus {

constexpr std::string_view kExifMark{"Exif\0\0", 6};

struct Decoded {
  Image image;
  std::string exif;
};

Decoded decode_jpeg(std::string_view file);
Decoded decode_png(std::string_view file);
Decoded decode_webp(std::string_view file);

}  // namespace libfocus
