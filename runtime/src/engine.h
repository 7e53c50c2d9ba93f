// A loaded folder, which threads share, and each thread's context.

#pragma once

#include <mutex>

#include "formats/bundle.h"
#include "pipelines/decoder.h"
#include "pipelines/encoder.h"

namespace libfocus {

class Engine {
 public:
  Engine(const fs::path& path, const focus_load_options& options);
  Engine(const Engine&) = delete;
  ~Engine();

  focus_sizes measure(Size frame) const;
  const EncoderModel& encoder() const;
  const DecoderModel& decoder() const;
  const Recipe& recipe() const { return bundle_ ? *bundle_->recipe : encoder().recipe; }
  std::vector<float> shift(const focus_decode_options& options) const;

  const Folder folder;
  const int threads;
  Backend backend;
  focus_info info{};

 private:
  std::optional<Bundle> bundle_;
};

// Threads that share one take turns.
class Context {
 public:
  Context(std::shared_ptr<const Engine> engine, void* stream);
  ~Context();

  void encode(const Frame& frame, const focus_encode_options& options,
              const focus_buffer& embeddings, const focus_buffer* keep);
  void encode(const focus_tiles& tiles, const focus_encode_options& options,
              const focus_buffer& embeddings, const focus_buffer* keep);
  Ids generate(const std::optional<Frame>& frame, const Ids& question, size_t length,
               const focus_decode_options& options);
  Ids unmask(const Ids& ids, const focus_decode_options& options);

  const std::shared_ptr<const Engine> engine;

 private:
  std::recursive_mutex mutex_;
  std::optional<Encoder> encoder_;
  std::optional<Decoder> decoder_;
  std::vector<uint8_t> pixels_;
};

}  // namespace libfocus
