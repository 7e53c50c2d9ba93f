#include "arguments.h"

constexpr char kUsage[] =
    R"(Usage: focus-generate DIR IMAGE ID... [--length N] [--steps N] [--block N]
                      [--temperature T] [--seed N] [--guidance G] [--strength S]
                      [--refresh N] [--threshold P] [--backend NAME] [--bundle FILE] [--threads N]

Prints the token ids of a decoder's answer to a question about a photo. The IDs are the question's.
Example: focus-generate mmada/ photo.jpg 198 3957 1070 --bundle uvc.bundle
)";

int main(int count, char** given) try {
  const Arguments arguments(
      count, given,
      {"--length", "--steps", "--block", "--temperature", "--seed", "--guidance", "--strength",
       "--refresh", "--threshold", "--backend", "--bundle", "--threads"});
  if (arguments.wants_help || arguments.words.size() < 3) return arguments.show_usage(kUsage);
  std::vector<int32_t> question;
  for (size_t n = 2; n < arguments.words.size(); ++n)
    question.push_back(Arguments::parse<int32_t>(arguments.words[n], "a token id"));
  uint16_t length = 128;
  arguments.read("--length", length);
  focus::DecodeOptions options;
  arguments.read("--steps", options.steps);
  arguments.read("--block", options.block);
  arguments.read("--temperature", options.temperature);
  arguments.read("--guidance", options.guidance);
  arguments.read("--refresh", options.refresh);
  arguments.read("--threshold", options.threshold);
  options.has_seed = arguments.read("--seed", options.seed);
  options.has_strength = arguments.read("--strength", options.strength);

  const focus::Image image(arguments.words[1]);
  focus::Context context(arguments.load_engine());
  std::string line;
  for (const int32_t id : context.generate(image.frame(), question, length, options))
    line += (line.empty() ? "" : " ") + std::to_string(id);
  if (std::puts(line.c_str()) < 0 || std::fflush(stdout) != 0)
    throw std::runtime_error("Cannot write the answer.");
} catch (const std::exception& error) {
  std::fprintf(stderr, "focus-generate: %s\n", error.what());
  return 1;
}
