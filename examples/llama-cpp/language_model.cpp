#include "language_model.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <numeric>

using std::to_string;

namespace {

constexpr size_t kBatch = 512;

bool takes_grid(const llama_model* model) {
  const llama_rope_type type = llama_model_rope_type(model);
  return type == LLAMA_ROPE_TYPE_MROPE || type == LLAMA_ROPE_TYPE_IMROPE;
}

size_t length_of(const Prompt& prompt) {
  size_t length = 0;
  for (const auto& part : prompt) {
    const Tokens* tokens = std::get_if<Tokens>(&part);
    length += tokens ? tokens->size() : std::get<focus::Piece>(part).count;
  }
  return length;
}

}  // namespace

LanguageModel::LanguageModel(const std::string& path) : path_(path) {
  if (!std::ifstream(path))
    throw std::runtime_error("Cannot read " + path + ": " + std::strerror(errno) + ".");
  model_.reset(llama_model_load_from_file(path.c_str(), llama_model_default_params()));
  if (!model_)
    throw std::runtime_error("llama.cpp cannot load " + path +
                             ". Give the language model's whole GGUF file, not an mmproj file.");
}

Prompt LanguageModel::tokenize(const std::vector<focus::Piece>& pieces, bool add_start,
                               size_t width) const {
  const std::string remedy = " Give the GGUF file of the checkpoint that was exported.";
  if (const size_t wanted = llama_model_n_embd_inp(get()); wanted != width)
    throw std::runtime_error(path_ + " takes embeddings of width " + to_string(wanted) +
                             ", and the engine's have " + to_string(width) + "." + remedy);
  Prompt prompt;
  if (add_start && llama_vocab_get_add_bos(vocabulary()))
    prompt.push_back(Tokens{llama_vocab_bos(vocabulary())});
  for (const focus::Piece& piece : pieces) {
    if (piece.kind == FOCUS_EMBEDDINGS) {
      if ((piece.planes > 1) != takes_grid(get()))
        throw std::runtime_error("Only one of " + path_ +
                                 " and the engine gives embeddings a row and a column." + remedy);
      prompt.push_back(piece);
      continue;
    }
    // Neighbours share a batch, since each batch goes through all the weights.
    if (prompt.empty() || !std::holds_alternative<Tokens>(prompt.back()))
      prompt.push_back(Tokens());
    Tokens& text = std::get<Tokens>(prompt.back());
    for (const llama_token token : tokenize(piece.text, piece.kind == FOCUS_MARKUP))
      text.push_back(token);
  }
  return prompt;
}

// Given no room, these two calls of llama.cpp return minus the room that they need.
Tokens LanguageModel::tokenize(const std::string& text, bool is_markup) const {
  const auto write = [&](llama_token* tokens, int32_t room) {
    return llama_tokenize(vocabulary(), text.data(), text.size(), tokens, room, false, is_markup);
  };
  Tokens tokens(-write(nullptr, 0));
  write(tokens.data(), tokens.size());
  return tokens;
}

std::string LanguageModel::spell(llama_token token) const {
  std::string text(-llama_token_to_piece(vocabulary(), token, nullptr, 0, 0, false), ' ');
  llama_token_to_piece(vocabulary(), token, text.data(), text.size(), 0, false);
  return text;
}

Answer::Answer(const LanguageModel& model, Prompt prompt, size_t most_tokens, int32_t threads)
    : model_(model), prompt_(std::move(prompt)), tokens_left_(most_tokens) {
  const size_t length = length_of(prompt_), held = llama_model_n_ctx_train(model.get());
  if (length > held || most_tokens > held - length)
    throw std::runtime_error("The image and prompt take " + to_string(length) +
                             " tokens and the answer up to " + to_string(most_tokens) +
                             ", but the language model holds " + to_string(held) +
                             ". Shorten the prompt or --max-new-tokens, or export with a smaller "
                             "--max-tiles or --max-pixels.");
  llama_context_params options = llama_context_default_params();
  options.n_ctx = length + most_tokens;
  options.n_batch = options.n_ubatch = kBatch;
  options.n_threads = options.n_threads_batch = threads;
  context_.reset(llama_init_from_model(model.get(), options));
  if (!context_)
    throw std::runtime_error("llama.cpp cannot make a context of " + to_string(options.n_ctx) +
                             " tokens.");
}

void Answer::read_prompt(const focus::Result& image) {
  for (const auto& part : prompt_) {
    if (const Tokens* tokens = std::get_if<Tokens>(&part)) {
      read(*tokens);
    } else {
      read(std::get<focus::Piece>(part), image);
    }
  }
}

std::optional<llama_token> Answer::next() {
  if (!tokens_left_ || (last_ && llama_vocab_is_eog(model_.vocabulary(), *last_))) return {};
  --tokens_left_;
  if (last_) read({*last_});
  const float* logits = llama_get_logits_ith(context_.get(), -1);
  const int32_t count = llama_vocab_n_tokens(model_.vocabulary());
  return last_ = llama_token(std::max_element(logits, logits + count) - logits);
}

// The positions are explicit: after a grid, llama.cpp's own count would go on from its start.
void Answer::read(Tokens tokens) {
  std::vector<llama_pos> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), position_);
  for (size_t done = 0; done < tokens.size(); done += kBatch) {
    llama_batch batch = llama_batch_get_one(&tokens[done], std::min(kBatch, tokens.size() - done));
    batch.pos = &positions[done];
    decode(batch);
  }
  position_ += tokens.size();
}

void Answer::read(const focus::Piece& run, const focus::Result& image) {
  for (size_t done = 0; done < run.count; done += kBatch) {
    const size_t count = std::min(kBatch, run.count - done);
    // For a grid, llama.cpp reads a fourth plane after time, row and column. It stays 0.
    std::vector<llama_pos> positions(count * (run.planes > 1 ? 4 : 1));
    for (size_t plane = 0; plane < run.planes; ++plane)
      for (size_t n = 0; n < count; ++n)
        positions[plane * count + n] = position_ + run.positions[plane * run.count + done + n];
    llama_batch batch{};
    batch.n_tokens = count;
    batch.embd = const_cast<float*>(&image.embeddings[(run.first + done) * image.sizes.width]);
    batch.pos = positions.data();
    decode(batch);
  }
  position_ += run.extent;
}

void Answer::decode(const llama_batch& batch) {
  if (const int32_t status = llama_decode(context_.get(), batch))
    throw std::runtime_error("llama_decode failed with status " + to_string(status) + ".");
}
