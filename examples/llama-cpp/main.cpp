#include <iostream>
#include <thread>

#include "arguments.h"
#include "language_model.h"

constexpr char kUsage[] = R"(Usage: focus-llama DIR MODEL.gguf IMAGE QUESTION [--max-new-tokens N]
                   [--print text|ids] [--ratio R] [--strategy NAME]
                   [--backend NAME] [--bundle FILE] [--threads N]

Answers a question about a photo, greedily, in up to N tokens (default: 128).
Example: focus-llama engine/ model.gguf photo.jpg "What is on the table?"
)";

void log_errors(ggml_log_level level, const char* message, void*) {
  if (level == GGML_LOG_LEVEL_ERROR) std::cerr << message;
}

int main(int count, char** given) try {
  const Arguments arguments(count, given,
                            {"--max-new-tokens", "--print", "--ratio", "--strategy", "--backend",
                             "--bundle", "--threads"});
  if (arguments.wants_help || arguments.words.size() != 4) return arguments.show_usage(kUsage);
  size_t most_tokens = 128;
  int32_t threads = 0;
  arguments.read("--max-new-tokens", most_tokens);
  arguments.read("--threads", threads);
  const std::string print = arguments.text("--print") ? arguments.text("--print") : "text";
  if (print != "text" && print != "ids")
    throw std::invalid_argument("--print is text or ids, not " + print + ".");
  focus::EncodeOptions options;
  options.has_ratio = arguments.read("--ratio", options.ratio);
  options.strategy = arguments.text("--strategy");

  llama_log_set(log_errors, nullptr);
  llama_backend_init();
  const focus::Image image(arguments.words[2]);
  const LanguageModel model(arguments.words[1]);
  const focus::Engine engine = arguments.load_engine();

  // The prompt needs only the image's sizes, so one that does not fit is refused before encoding.
  const focus_sizes sizes = engine.measure(image.frame());
  const std::vector<focus::Piece> pieces = engine.pieces(sizes, arguments.words[3]);
  Answer answer(model, model.tokenize(pieces, engine.info().add_start, sizes.width), most_tokens,
                threads ? threads : std::thread::hardware_concurrency());
  answer.read_prompt(focus::Context(engine).encode(image.frame(), options));

  bool started = false;
  while (const std::optional<llama_token> token = answer.next()) {
    std::string text = print == "ids" ? " " + std::to_string(*token) : model.spell(*token);
    if (!started) text.erase(0, text.find_first_not_of(" \n"));
    started |= !text.empty();
    std::cout << text << std::flush;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << "focus-llama: " << error.what() << '\n';
  return 1;
}
