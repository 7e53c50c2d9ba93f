// A GGUF file in llama.cpp, fed with libfocus's pieces.

#pragma once

#include <llama-cpp.h>

#include <focus.hpp>
#include <optional>
#include <variant>

using Tokens = std::vector<llama_token>;
using Prompt = std::vector<std::variant<Tokens, focus::Piece>>;  // text, or a run of embeddings

class LanguageModel {
 public:
  explicit LanguageModel(const std::string& path);

  // Refuses embeddings that the model cannot take.
  Prompt tokenize(const std::vector<focus::Piece>& pieces, bool add_start, size_t width) const;
  std::string spell(llama_token token) const;

  llama_model* get() const { return model_.get(); }
  const llama_vocab* vocabulary() const { return llama_model_get_vocab(get()); }

 private:
  Tokens tokenize(const std::string& text, bool is_markup) const;

  std::string path_;
  llama_model_ptr model_;
};

// One prompt, and its greedy answer.
class Answer {
 public:
  // Refuses a prompt and an answer that the model's context does not hold.
  Answer(const LanguageModel& model, Prompt prompt, size_t most_tokens, int32_t threads);

  void read_prompt(const focus::Result& image);
  std::optional<llama_token> next();  // the last is an end token, unless `most_tokens` came first

 private:
  void read(Tokens tokens);
  void read(const focus::Piece& run, const focus::Result& image);
  void decode(const llama_batch& batch);

  const LanguageModel& model_;
  const Prompt prompt_;
  size_t tokens_left_;
  llama_context_ptr context_;
  llama_pos position_ = 0;
  std::optional<llama_token> last_;
};
