#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>

#include "arguments.h"

constexpr char kUsage[] = R"(Usage: focus-encode DIR IMAGE OUT.npy [--ratio R] [--strategy NAME]
                    [--backend NAME] [--bundle FILE] [--threads N]

Writes a photo's embeddings, float32 [image tokens, language model width].
Example: focus-encode engine/ photo.jpg photo.npy --ratio 0.6
)";

// An earlier file stays until the new one is whole.
void save_npy(const std::string& path, const focus::Result& result) {
  std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (" +
                       std::to_string(result.sizes.image_tokens) + ", " +
                       std::to_string(result.sizes.width) + ")}";
  header.resize(117, ' ');  // the data then starts at byte 128
  const std::string partial = path + "." + std::to_string(std::random_device()()) + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file.write("\x93NUMPY\x01\x00\x76\x00", 10) << header << '\n';
  file.write(reinterpret_cast<const char*>(result.embeddings.data()),
             result.embeddings.size() * sizeof(float));
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return;
  const std::string reason = std::strerror(errno);
  std::remove(partial.c_str());
  throw std::runtime_error("Cannot write " + path + ": " + reason + ".");
}

int main(int count, char** given) try {
  const Arguments arguments(count, given,
                            {"--ratio", "--strategy", "--backend", "--bundle", "--threads"});
  if (arguments.wants_help || arguments.words.size() != 3) return arguments.show_usage(kUsage);
  const std::string& out = arguments.words[2];
  if (out.size() < 4 || out.substr(out.size() - 4) != ".npy")  // `*.jpg` must not cost a photo
    throw std::invalid_argument("The result's name must end in .npy, and is " + out + ".");
  focus::EncodeOptions options;
  options.has_ratio = arguments.read("--ratio", options.ratio);
  options.strategy = arguments.text("--strategy");

  const focus::Image image(arguments.words[1]);
  focus::Context context(arguments.load_engine());
  save_npy(out, context.encode(image.frame(), options));
} catch (const std::exception& error) {
  std::fprintf(stderr, "focus-encode: %s\n", error.what());
  return 1;
}
