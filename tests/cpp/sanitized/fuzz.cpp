// libFuzzer's entry for the manifest and bundle readers. docs/architecture.md has the commands.

#include "formats/bundle.h"
#include "pipelines/encoder.h"
#include "pipelines/pieces.h"

using namespace libfocus;

namespace {

// Instrumented resizing of large images would take all the time.
bool stays_small(const Manifest& manifest, Size size) {
  const Preprocessing& preprocessing = manifest.encoder
                                           ? manifest.encoder->preprocessing
                                           : manifest.decoder->image_tokenizer->preprocessing;
  Plan plan(size, preprocessing.filter);
  for (const Step& step : preprocessing.steps) {
    if (plan.size.width * plan.size.height > 20000) return false;
    step.extend(plan);
  }
  return plan.size.width * plan.size.height <= 20000;
}

// A manifest that is accepted also has to be safe to compute with.
void read_as_manifest(const std::string& input) {
  const Manifest manifest = parse_manifest(input, "manifest.json");
  for (const std::string& graph : manifest.graphs())
    for (const std::vector<Port>& ports : profile_of(manifest, graph))
      for (const Port& port : ports) port.bytes();
  for (const Size size : {Size{1, 1}, {37, 23}, {640, 480}, {3, 16000}, {1 << 20, 170}}) {
    const Tiling tiling(manifest, size);
    if (manifest.encoder) measure_tiles(*manifest.encoder, tiling.bytes(), tiling.grid);
    if (!stays_small(manifest, size)) continue;
    if (const auto& encoder = manifest.encoder; encoder && encoder->layout)
      lay_out(*encoder, measure_tiles(*encoder, tiling.bytes(), tiling.grid), "Why?");
    std::vector<uint8_t> frame(size.width * size.height * 3), pixels(tiling.bytes());
    tiling.cut({{frame.data(), size, size_t(size.width) * 3, nullptr}, true}, pixels.data(), 1);
  }
}

void read_as_bundle(const std::string& input) {
  const Bundle bundle = parse_bundle(input, "bundle");
  if (bundle.uvc && elements(bundle.uvc->shape) < 1 << 20) bundle.uvc->shift(bundle.uvc->strength);
}

// Mutations would never get past the checksum.
void read_as_body(const std::string& input) {
  read_as_bundle(text(R"({"format_version":2,"sha256":")", sha256_of_text(input), R"(","bundle":)",
                      input, "}"));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  for (const auto read : {read_as_manifest, read_as_bundle, read_as_body}) {
    try {
      read({data, size});
    } catch (const Error&) {
    }
  }
  return 0;
}
