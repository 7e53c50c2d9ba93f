#include "images/codecs.h"

// clang-format off: jpeglib.h needs FILE, and jerror.h needs jpeglib.h.
#include <jerror.h>
#include <jpeglib.h>

#include <cstdio>
// clang-format on

#include <png.h>
#include <webp/demux.h>

#include <cstring>
#include <vector>

namespace libfocus {
namespace {

const uint8_t* bytes_of(std::string_view file) {
  return reinterpret_cast<const uint8_t*>(file.data());
}
std::string text_of(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

uint8_t product(int a, int b) { return uint8_t((a * b + 127) / 255); }

Image blank_within_limits(int64_t width, int64_t height) {
  check_image_size({width, height});
  return Image::blank({width, height});
}

void put_on_white(const uint8_t* rgba, const Image& image) {
  uint8_t* out = image.writable(0, 0);
  for (int64_t n = 0; n < image.size.width * image.size.height; ++n, rgba += 4)
    for (int channel = 0; channel < 3; ++channel)
      *out++ = 255 - product(255 - rgba[channel], rgba[3]);
}

// The C libraries' handlers must not return. Linux's ABIs let an exception pass through them.
[[noreturn]] void throw_jpeg_error(j_common_ptr jpeg) {
  char message[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, message);
  throw BadFile(message, ".");
}

[[noreturn]] void throw_png_error(png_structp, const char* message) { throw BadFile(message, "."); }

void read_png_bytes(png_structp png, png_bytep into, size_t size) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (size > rest.size()) throw BadFile("it is cut short.");
  std::memcpy(into, rest.data(), size);
  rest.remove_prefix(size);
}

}  // namespace

Decoded decode_jpeg(std::string_view file) {
  jpeg_decompress_struct jpeg{};
  jpeg_error_mgr errors;
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = throw_jpeg_error;
  errors.emit_message = [](j_common_ptr state, int) {  // cameras' files often draw other warnings
    if (state->err->msg_code == JWRN_JPEG_EOF) throw BadFile("it is cut short.");
  };
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(
      &jpeg, jpeg_destroy_decompress);
  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, bytes_of(file), file.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);
  Decoded decoded{blank_within_limits(jpeg.image_width, jpeg.image_height), {}};
  for (auto* marker = jpeg.marker_list; marker && decoded.exif.empty(); marker = marker->next)
    if (const auto data = text_of(marker->data, marker->data_length); data.rfind(kExifMark, 0) == 0)
      decoded.exif = data;

  const bool has_inks = jpeg.num_components == 4;
  jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&jpeg);
  std::vector<uint8_t> inks(has_inks * 4 * jpeg.output_width);
  for (int64_t y = 0; y < decoded.image.size.height; ++y) {
    uint8_t *rgb = decoded.image.writable(0, y), *row = has_inks ? inks.data() : rgb;
    jpeg_read_scanlines(&jpeg, &row, 1);
    for (size_t n = 0; n < inks.size(); n += 4)  // stored inverted, as Adobe's programs write them
      for (int channel = 0; channel < 3; ++channel)
        *rgb++ = product(inks[n + channel], inks[n + 3]);
  }
  return decoded;
}

Decoded decode_png(std::string_view file) {
  struct Reader {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, throw_png_error,
                                             [](png_structp, const char*) {});
    png_infop info = png_create_info_struct(png);
    ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }
  } reader;
  const auto [png, info] = std::pair(reader.png, reader.info);
  if (!info) throw std::bad_alloc();
  png_set_read_fn(png, &file, read_png_bytes);
  png_read_info(png, info);
  Decoded decoded{
      blank_within_limits(png_get_image_width(png, info), png_get_image_height(png, info)), {}};
  const auto [width, height] = decoded.image.size;

  png_set_expand(png);
  png_set_gray_to_rgb(png);
  (png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY ? png_set_scale_16 : png_set_strip_16)(png);
  png_set_interlace_handling(png);
  png_read_update_info(png, info);
  const bool has_alpha = png_get_channels(png, info) == 4;
  std::vector<uint8_t> rgba(has_alpha * 4 * width * height);
  std::vector<uint8_t*> rows(height);
  for (int64_t y = 0; y < height; ++y)
    rows[y] = has_alpha ? &rgba[4 * width * y] : decoded.image.writable(0, y);
  png_read_image(png, rows.data());
  png_read_end(png, info);
  if (has_alpha) put_on_white(rgba.data(), decoded.image);

  png_uint_32 size;
  if (png_bytep exif; png_get_eXIf_1(png, info, &size, &exif)) decoded.exif = text_of(exif, size);
  return decoded;
}

Decoded decode_webp(std::string_view file) {
  const WebPData data{bytes_of(file), file.size()};
  const BadFile damaged("it is not a whole WebP file.");
  int width, height;
  if (!WebPGetInfo(data.bytes, data.size, &width, &height)) throw damaged;
  Decoded decoded{blank_within_limits(width, height), {}};
  // This decoder reads stills too, and gives an animation's first frame.
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas;
  uint8_t* rgba;
  int milliseconds;
  if (!decoder || !WebPAnimDecoderGetInfo(decoder.get(), &canvas) ||
      int(canvas.canvas_width) != width || int(canvas.canvas_height) != height ||
      !WebPAnimDecoderGetNext(decoder.get(), &rgba, &milliseconds))
    throw damaged;
  put_on_white(rgba, decoded.image);
  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &exif)) {
    decoded.exif = text_of(exif.chunk.bytes, exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return decoded;
}

}  // namespace libfocus
