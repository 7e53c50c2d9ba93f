#include "pipelines/decoder.h"

#include <numeric>
#include <random>

#include "pipelines/comparison.h"

namespace libfocus {
namespace {

// Of temperature or guidance: far past any use, and far short of what fp32 cannot hold.
constexpr double kMostScale = 100;
// On a GPU a change of shape needs a wait, and so few rows cost the LM head next to nothing.
constexpr int64_t kGpuRowMultiple = 128;

// A row's noise does not depend on how many follow it.
std::vector<float> gumbel_noise(uint64_t seed, uint32_t block, uint32_t step, size_t count) {
  std::seed_seq seeds{block, step, uint32_t(seed), uint32_t(seed >> 32)};
  std::mt19937_64 bits(seeds);
  std::vector<float> noise(count);
  for (float& value : noise)  // the standard's distributions differ from library to library
    value = float(-std::log(-std::log((double(bits() >> 12) + 0.5) * 0x1p-52)));
  return noise;
}

Ids first_positions(int64_t count) {
  Ids positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace

Decoding::Decoding(const DecoderModel& model, const focus_decode_options& options, bool stop_at_end)
    : steps(options.steps),
      block(options.block),
      refresh(options.refresh),
      temperature(options.temperature),
      guidance(options.guidance),
      threshold(options.threshold),
      seed(options.has_seed || !temperature ? options.seed : std::random_device()()),
      stop(stop_at_end) {
  if (steps < 0)
    throw BadArgument("`steps` must be a whole number from 1, or 0 for the usual, not ", steps,
                      ".");
  if (block < 1) throw BadArgument("`block` must be a whole number from 1, not ", block, ".");
  if (refresh < 1) throw BadArgument("`refresh` must be a whole number from 1, not ", refresh, ".");
  if (!(0 < threshold && threshold <= 1))
    throw BadArgument("The threshold is a probability above 0 and up to 1, not ", threshold, ".");
  if (!model.decodes_fast && (refresh > 1 || threshold < 1))
    throw BadArgument(
        "A folder from before format 3 takes no refresh or threshold. Export it again.");
  for (const auto& [name, value] : {std::pair("temperature", temperature), {"guidance", guidance}})
    if (!(0 <= value && value <= kMostScale))
      throw BadArgument("The ", name, " is 0 to ", kMostScale, ", not ", value, ".");
}

void check_length(const DecoderModel& model, size_t length) {
  if (length < 1 || length > size_t(model.max_length))
    throw BadArgument("The sequence takes ", length, " tokens, and this engine holds 1 to ",
                      model.max_length,
                      ". Shorten the prompt or the answer, or export with a larger --max-length.");
}

Ids mask_positions(const DecoderModel& model, const Ids& ids) {
  Ids positions;
  for (size_t n = 0; n < ids.size(); ++n) {
    if (ids[n] < 0 || ids[n] >= model.vocabulary)
      throw BadArgument("Token ids are whole numbers from 0 to ", model.vocabulary - 1, ", not ",
                        ids[n], ".");
    if (ids[n] == model.mask_id) positions.push_back(int32_t(n));
  }
  return positions;
}

bool ends_answer(const DecoderModel& model, int32_t id) {
  return std::count(model.end_ids.begin(), model.end_ids.end(), id);
}

Decoder::Decoder(const DecoderModel& model, const Backend& backend, void* stream)
    : workspace(backend, stream), model_(model), backend_(backend) {
  if (!backend.gpu) return;
  // Room for the largest exact call, so that none allocates. A cache is large, and grows in use.
  const DecoderSizes most{model.max_length, model.max_block, 2};
  workspace.bind({decoder_ports(model, most), sampler_ports(model, most)});
  if (const auto& image = model.image_tokenizer)
    for (const Size size : image->preprocessing.sizes())
      workspace.bind({image_tokenizer_ports(*image, size)});
}

void Decoder::require_finite(const Port& tensor) {
  if (!all_finite(workspace.read<float>(tensor)))
    throw Mismatch("The decoder's result is not finite in ", backend_.precision,
                   ". Lower the strength or the guidance, or export with a wider --precision.");
}

Ids Decoder::tokenize(const std::vector<uint8_t>& pixels, Size size) {
  const Ports ports = image_tokenizer_ports(*model_.image_tokenizer, size);
  Ids codes;
  workspace.finish([&] {
    workspace.write("pixels", pixels);
    workspace.bind({ports});
    workspace.run(kImageTokenizer);
    require_finite(ports.outputs[1]);
    codes = workspace.read<int32_t>(ports.outputs[0]);
  });
  return codes;
}

DecoderSizes Decoder::start(const Ids& ids, const Ids& answer, const Ids& rows,
                            const std::vector<float>& shift, const Decoding& decoding) {
  std::vector<uint8_t> in_answer(ids.size());
  for (const int32_t position : answer) in_answer[position] = true;
  std::vector<float> guidance{float(decoding.guidance + 1)};
  if (decoding.guidance) guidance.push_back(float(-decoding.guidance));
  workspace.write("ids", ids);
  workspace.write("present", std::vector<uint8_t>(ids.size(), true));
  workspace.write("answer", in_answer);
  workspace.write("rows", rows);
  workspace.write("shift", shift);
  workspace.write("guidance", guidance);
  workspace.write("temperature", std::vector{float(decoding.temperature)});
  workspace.write("noise", std::vector<float>(rows.size() * model_.draws()));
  workspace.write("total", std::vector{0.0f});
  const double sure = decoding.threshold;  // the sampler ranks by log-odds
  workspace.write("threshold",
                  std::vector{sure < 1 ? float(std::log(sure / (1 - sure))) : INFINITY});
  const DecoderSizes sizes{int64_t(ids.size()), int64_t(rows.size()), int64_t(guidance.size())};
  workspace.write("start", Ids{0});
  workspace.write("fresh", first_positions(sizes.length));
  workspace.write("record",
                  first_positions(decoding.refresh > 1 ? std::max(answer.front(), 1) : 1));
  for (const auto& [cache, recorded] : cache_ports(model_, sizes))
    workspace.write(cache.name, std::vector<float>(elements(cache.shape)));
  return sizes;
}

void Decoder::forward(const DecoderSizes& sizes) {
  workspace.bind({decoder_ports(model_, sizes), sampler_ports(model_, sizes)});
  workspace.run(kDecoder);
}

void Decoder::commit(const DecoderSizes& sizes, int32_t count) {
  const Ports ports = sampler_ports(model_, sizes);
  workspace.write("counts", Ids{count});
  workspace.bind({ports});
  workspace.run(kSampler);
  for (const Port& next : ports.outputs)  // `next_x` replaces `x`
    workspace.read(next, workspace.reserve(next.name.substr(sizeof "next"), next.bytes()));
}

// What a step recorded becomes the cache. A second swap gives its memory back.
void Decoder::swap_cache(int32_t start) {
  for (const auto& [cache, recorded] : cache_ports(model_, {1, 1}))
    workspace.swap(cache.name, recorded.name);
  workspace.write("start", Ids{start});
}

// The ids stay on the device from a block's first step to its last.
Ids Decoder::fill(const DecoderSizes& whole, const Block& block, uint32_t number,
                  int32_t prompt_length, const Decoding& decoding) {
  bool holds_cache = false;
  for (int32_t step = 0, left = int32_t(whole.rows); left && step < block.steps; ++step) {
    DecoderSizes sizes = whole;
    if (holds_cache != bool(step % decoding.refresh))
      swap_cache((holds_cache = !holds_cache) ? prompt_length : 0);
    if (holds_cache) {
      sizes.fresh -= prompt_length;
      sizes.cached = std::max(prompt_length, 1);
    } else if (decoding.refresh > 1 && step < block.steps - 1) {
      sizes.record = std::max(prompt_length, 1);
    }
    sizes.rows = std::min(round_up(left, backend_.gpu ? kGpuRowMultiple : 1), whole.rows);
    if (decoding.temperature)
      workspace.write("noise",
                      gumbel_noise(decoding.seed, number, step, sizes.rows * model_.draws()));
    forward(sizes);
    commit(sizes, block.count_at(step));
    left -= block.count_at(step);
    if (decoding.threshold < 1) {  // only then does the host wait to learn how many masks are left
      const Ids rows = workspace.read<int32_t>({"rows", {sizes.rows}});
      left = int32_t(rows.size() - std::count(rows.begin(), rows.end(), -1));
    }
  }
  if (holds_cache) swap_cache(0);
  require_finite({"total", {1}});
  return workspace.read<int32_t>({"ids", {whole.length}});
}

Ids Decoder::unmask(Ids ids, const std::vector<float>& shift, const Decoding& decoding) {
  check_length(model_, ids.size());
  const Ids answer = mask_positions(model_, ids);
  const std::vector<Block> blocks = plan_blocks(answer, decoding.steps, decoding.block);
  for (const Block& block : blocks)
    if (int64_t(block.positions.size()) > model_.max_block)
      throw BadArgument("A block holds up to ", model_.max_block, " masks, not ",
                        block.positions.size(), ". Use a smaller block.");
  workspace.finish([&] {
    for (uint32_t number = 0; number < blocks.size(); ++number) {
      const Ids& rows = blocks[number].positions;
      ids = fill(start(ids, answer, rows, shift, decoding), blocks[number], number, answer.front(),
                 decoding);
      const auto ends = [&](int32_t position) { return ends_answer(model_, ids[position]); };
      if (decoding.stop && std::any_of(rows.begin(), rows.end(), ends)) break;
    }
  });
  return ids;
}

}  // namespace libfocus
