#include "arguments.h"

constexpr char kUsage[] = R"(Usage: focus-build DIR [--memory MIB]

Adds TensorRT engines for this machine's GPU to an engine folder.
Example: focus-build engine/ --memory 4096
)";

int main(int count, char** given) try {
  const Arguments arguments(count, given, {"--memory"});
  if (arguments.wants_help || arguments.words.size() != 1) return arguments.show_usage(kUsage);
  uint32_t mebibytes = 0;
  arguments.read("--memory", mebibytes);
  std::fputs("Building. This can take many minutes.\n", stderr);
  focus::build(arguments.words[0], size_t{mebibytes} << 20);
} catch (const std::exception& error) {
  std::fprintf(stderr, "focus-build: %s\n", error.what());
  return 1;
}
