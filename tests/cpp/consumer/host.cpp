// A host that the tests and benchmarks drive; tests/support/cpp_host.py is the other end.
//
// A request is a line of tab-separated `key=value`, and so is its reply. Arrays travel as files.

#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <focus.hpp>
#include <fstream>
#include <functional>
#include <future>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>

#ifdef HOST_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

using Fields = std::map<std::string, std::string>;

#ifdef HOST_HAS_DOUBLES
Fields control_doubles(const Fields& request);
#endif

namespace {

struct Request : Fields {
  const char* text(const char* key) const { return count(key) ? at(key).c_str() : nullptr; }
  double number(const char* key, double otherwise = 0) const {
    return count(key) ? std::atof(text(key)) : otherwise;
  }

  template <class T>
  std::vector<T> array(const char* key) const {
    std::ifstream file(at(key), std::ios::binary | std::ios::ate);
    std::vector<T> values(file.tellg() / sizeof(T));
    file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
    return values;
  }
};

struct Outcome {
  Fields reply;
  std::map<std::string, std::string> files;
};

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  const char* data = reinterpret_cast<const char*>(values.data());
  return {data, data + values.size() * sizeof(T)};
}

Fields fields_of(const focus_sizes& sizes) {
  using std::to_string;
  return {{"rows", to_string(sizes.rows)},
          {"columns", to_string(sizes.columns)},
          {"tiles", to_string(sizes.tiles)},
          {"tokens", to_string(sizes.tokens)},
          {"width", to_string(sizes.width)}};
}

std::optional<focus::Engine> engine;
std::optional<focus::Context> context;
std::shared_ptr<void> stream;

// One request's input, read before any timing.
class Call {
 public:
  explicit Call(const Request& request) : request_(request) {
    if (request.count("pixels")) pixels_ = request.array<uint8_t>("pixels");
    if (request.count("ids")) ids_ = request.array<int32_t>("ids");
    const auto whole = [&](const char* key) { return int32_t(request.number(key)); };
    frame_ = {pixels_.data(), pixels_.size(),  size_t(whole("stride")),
              whole("width"), whole("height"), whole("order")};
    tiles_ = {pixels_.data(), pixels_.size(), FOCUS_HOST, whole("rows"), whole("columns")};
    encoding_.has_ratio = request.count("ratio");
    encoding_.ratio = request.number("ratio");
    encoding_.strategy = request.text("strategy");
    decoding_.steps = whole("steps");
    decoding_.block = int32_t(request.number("block", decoding_.block));
    decoding_.temperature = request.number("temperature");
    decoding_.guidance = request.number("guidance");
    decoding_.refresh = int32_t(request.number("refresh", 1));
    decoding_.threshold = request.number("threshold", 1);
    decoding_.has_seed = request.count("seed");
    decoding_.seed = whole("seed");
    decoding_.has_strength = request.count("strength");
    decoding_.strength = request.number("strength");
    decoding_.ignore_end = whole("ignore_end");
  }

  // Gives a function that describes the result, so that describing it is not timed.
  std::function<Outcome()> run(focus::Context& in) const {
    const std::string& call = request_.at("call");
    std::optional<focus::Image> image;
    const focus_frame& frame =
        request_.count("path") ? image.emplace(request_.at("path")).frame() : frame_;
    if (call == "prepare")
      return [pixels = engine->prepare(frame), sizes = engine->measure(frame)] {
        return Outcome{fields_of(sizes), {{"pixels", bytes_of(pixels)}}};
      };
    if (call == "encode") {
      return [result = request_.count("on_device") ? encode_on_device(in)
                       : request_.count("rows")    ? in.encode(tiles_, encoding_)
                                                   : in.encode(frame, encoding_)] {
        return Outcome{
            fields_of(result.sizes),
            {{"embeddings", bytes_of(result.embeddings)}, {"keep", bytes_of(result.keep)}}};
      };
    }
    return
        [ids = call == "unmask"
                   ? in.unmask(ids_, decoding_)
                   : in.generate(frame, ids_, size_t(request_.number("length", 128)), decoding_)] {
          return Outcome{{}, {{"ids", bytes_of(ids)}}};
        };
  }

  focus_sizes measure() const {
    return request_.count("rows") ? engine->measure(tiles_) : engine->measure(frame_);
  }

 private:
  // The pixels are still on their way down the host's stream when the call starts.
  focus::Result encode_on_device([[maybe_unused]] focus::Context& in) const {
#ifdef HOST_HAS_CUDA
    const focus_sizes sizes = engine->measure(tiles_);
    focus::Result result{sizes, std::vector<float>(sizes.image_tokens * sizes.width),
                         std::vector<uint8_t>(sizes.tiles * sizes.tokens)};
    std::vector<std::shared_ptr<void>> owners;
    const auto allocate = [&](size_t bytes) {
      void* data = nullptr;
      cudaMalloc(&data, bytes);
      owners.emplace_back(data, cudaFree);
      return focus_buffer{data, bytes, FOCUS_DEVICE};
    };
    const focus_buffer pixels = allocate(pixels_.size()), keep = allocate(result.keep.size());
    const focus_buffer embeddings = allocate(result.embeddings.size() * sizeof(float));
    const auto copy = [](void* to, const void* from, size_t bytes) {
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStream_t(stream.get()));
    };
    copy(pixels.data, pixels_.data(), pixels.size);
    const auto memory = int32_t(request_.number("claimed_memory", FOCUS_DEVICE));
    in.encode(focus_tiles{static_cast<uint8_t*>(pixels.data), pixels.size, memory, tiles_.rows,
                          tiles_.columns},
              embeddings, &keep, encoding_);
    copy(result.embeddings.data(), embeddings.data, embeddings.size);
    copy(result.keep.data(), keep.data, keep.size);
    cudaStreamSynchronize(cudaStream_t(stream.get()));
    return result;
#else
    throw std::logic_error("this host has no CUDA");
#endif
  }

  const Request& request_;
  std::vector<uint8_t> pixels_;
  std::vector<int32_t> ids_;
  focus_frame frame_;
  focus_tiles tiles_;
  focus::EncodeOptions encoding_;
  focus::DecodeOptions decoding_;
};

void unload() {
  engine.reset();  // before its context, which has to survive that
  context.reset();
  stream.reset();
}

Fields load(const Request& request) {
  unload();
  std::string warnings;
  focus::LoadOptions options;
  options.backend = request.text("backend");
  options.bundle = request.text("bundle");
  options.threads = int32_t(request.number("threads"));
  options.warn = [](const char* message, void* data) {
    *static_cast<std::string*>(data) += message;
  };
  options.warn_data = &warnings;
  const focus_info& info = engine.emplace(request.at("folder"), options).info();
#ifdef HOST_HAS_CUDA
  if (cudaStream_t made; request.count("stream") &&
                         cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking) == cudaSuccess)
    stream = std::shared_ptr<CUstream_st>(made, cudaStreamDestroy);
#endif
  context.emplace(*engine, stream.get());
  const auto flag = [](bool value) { return value ? "1" : ""; };
  return {{"backend", info.backend},
          {"warnings", warnings},
          {"on_gpu", flag(info.on_gpu)},
          {"calibrated", flag(info.calibrated)},
          {"add_start", flag(info.add_start)},
          {"trim", flag(info.trim_question)},
          {"before", info.is_decoder ? info.before_question : ""},
          {"after", info.is_decoder ? info.after_question : ""}};
}

// With `workers`, each has a context of its own, and all their results have to be this thread's.
Outcome run_call(const Request& request) {
  const Call call(request);
  const int repeats = int(request.number("repeats", 1));
  std::function<Outcome()> result;
  const auto start = std::chrono::steady_clock::now();
  for (int n = 0; n < repeats; ++n) result = call.run(*context);
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
  Outcome outcome = result();
  outcome.reply["microseconds"] = std::to_string(taken.count() / repeats);

  std::vector<std::future<void>> workers;
  for (int n = 0; n < request.number("workers"); ++n) {
    workers.push_back(std::async(std::launch::async, [&] {
      focus::Context own(*engine);
      for (int round = 0; round < 4; ++round)
        if (call.run(own)().files != outcome.files)
          throw std::logic_error("a thread's result differs");
    }));
  }
  for (std::future<void>& worker : workers) worker.get();
  return outcome;
}

// Six numbers for each piece are in the reply, and the texts and positions in two files.
Outcome lay_out(const Request& request) {
  const std::vector<char> question = request.array<char>("question");
  Outcome outcome{{{"pieces", ""}}, {{"texts", ""}, {"positions", ""}}};
  for (const focus::Piece& piece :
       engine->pieces(Call(request).measure(), {question.data(), question.size()})) {
    for (const size_t number : {size_t(piece.kind), piece.text.size(), piece.first, piece.count,
                                piece.planes, piece.extent})
      outcome.reply["pieces"] += std::to_string(number) + " ";
    outcome.files["texts"] += piece.text;
    outcome.files["positions"] += bytes_of(piece.positions);
  }
  return outcome;
}

Outcome handle(const Request& request) {
  const std::string& call = request.at("call");
  if (call == "load") return {load(request), {}};
  if (call == "unload") return unload(), Outcome{};
  if (call == "pieces") return lay_out(request);
  if (call == "build")
    return focus::build(request.at("folder"), size_t(request.number("memory"))), Outcome{};
  if (call == "read") {
    const focus::Image image(request.at("path"));
    const focus_frame& frame = image.frame();
    return {{{"width", std::to_string(frame.width)}},
            {{"pixels", {frame.data, frame.data + frame.size}}}};
  }
  if (call == "memory") {
    size_t pages;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    const struct mallinfo2 heap = mallinfo2();
    return {{{"resident", std::to_string(pages * getpagesize())},
             {"heap", std::to_string(heap.uordblks + heap.hblkhd)}},
            {}};
  }
#ifdef HOST_HAS_DOUBLES
  if (call == "doubles") return {control_doubles(request), {}};
#endif
  return run_call(request);
}

}  // namespace

int main(int, char** arguments) {
  const std::string folder = arguments[1];
  for (std::string line; std::getline(std::cin, line);) {
    Request request;
    std::istringstream fields(line);
    for (std::string key; std::getline(fields, key, '=');) std::getline(fields, request[key], '\t');
    Outcome outcome;
    try {
      outcome = handle(request);
    } catch (const focus::Error& error) {
      outcome.reply = {{"error", error.what()}, {"kind", std::to_string(error.kind)}};
    }
    for (const auto& [name, content] : outcome.files)
      std::ofstream(folder + "/" + name, std::ios::binary) << content;
    for (const auto& [key, value] : outcome.reply) {
      std::cout << key << '=';
      for (const char letter : value)
        std::cout << (letter == '\n' ? '\v' : letter == '\t' ? ' ' : letter);
      std::cout << '\t';
    }
    std::cout << std::endl;
  }
  unload();
}
