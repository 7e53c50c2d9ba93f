#include "images/reading.h"

#include <libexif/exif-data.h>

#include <cstring>

#include "images/codecs.h"

namespace libfocus {
namespace {

constexpr size_t kMostBytes = 1 << 30;

Decoded decode(std::string_view file) {
  if (file.substr(0, 3) == "\xff\xd8\xff") return decode_jpeg(file);
  if (file.substr(0, 4) == "\x89PNG") return decode_png(file);
  if (file.substr(0, 4) == "RIFF") return decode_webp(file);
  throw BadFile(file.empty() ? "it is empty." : "it is none of JPEG, PNG, WebP.");
}

int orientation_in(std::string exif) {
  if (exif.empty()) return 1;
  if (exif.rfind(kExifMark, 0) != 0) exif.insert(0, kExifMark);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<uint8_t*>(exif.data()), unsigned(exif.size())),
      exif_data_unref);
  if (!data) throw std::bad_alloc();
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

Image upright(const Image& stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool turns = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const auto [width, height] = stored.size;
  const Image shown = Image::blank(turns ? Size{height, width} : stored.size);
  constexpr int64_t kStrip = 64;  // columns at a time, so that a turn stays in the cache
  for (int64_t left = 0; left < shown.size.width; left += kStrip) {
    for (int64_t y = 0; y < shown.size.height; ++y) {
      for (int64_t x = left; x < std::min(left + kStrip, shown.size.width); ++x) {
        const int64_t column = turns ? y : x, row = turns ? x : y;
        const uint8_t* pixel = stored.at(from_right ? width - 1 - column : column,
                                         from_bottom ? height - 1 - row : row);
        std::memcpy(shown.writable(x, y), pixel, 3);
      }
    }
  }
  return shown;
}

}  // namespace

Image read_image(const fs::path& path) {
  const std::string file = read_file(path, kMostBytes);
  try {
    const Decoded decoded = decode(file);
    return upright(decoded.image, orientation_in(decoded.exif));
  } catch (const Error& error) {
    throw BadFile("Cannot read ", path, ": ", error.what());
  }
}

}  // namespace libfocus
