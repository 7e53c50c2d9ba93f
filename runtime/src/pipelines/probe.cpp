#include "pipelines/probe.h"

#include <numeric>

#include "formats/cache.h"
#include "formats/npz.h"
#include "pipelines/comparison.h"
#include "pipelines/decoder.h"
#include "pipelines/encoder.h"

namespace libfocus {
namespace {

// Far above chance, and low enough that near-ties never lock a user out of a sound engine.
constexpr double kLeastAgreement = 0.9;

template <class... Parts>
[[noreturn]] void fail(const Parts&... fault) {
  throw Mismatch(fault..., ". Export with --precision fp32, or use another backend.");
}

double agreement(const std::vector<uint8_t>& a, const std::vector<uint8_t>& b) {
  const auto shared = [](const auto& x, const auto& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  return shared(a, b) / std::max(shared(a, a), shared(b, b));
}

void probe_encoder(const Manifest& manifest, const Backend& backend, const Npz& probe) {
  const EncoderModel& model = *manifest.encoder;
  const Ids grid = model.any_size ? probe.read<int32_t>("grid", {2}).values : Ids{1, 1};
  const int64_t tokens = model.any_size ? int64_t{grid[0]} * grid[1] : model.most_tokens();
  const auto pixels =
      probe.read<uint8_t>("pixels", stage1_ports(manifest, {1, tokens, 1, 1}).inputs[0].shape)
          .values;
  const auto expected =
      probe.read<float>("embeddings", {1, model.outputs_for(tokens), model.output_width}).values;
  const Ids slots = probe.read<int32_t>("slots", {1, -1}).values;
  const std::vector<uint8_t> expected_keep = keep_from_slots(slots, 1, tokens);

  Encoder encoder(manifest, backend, nullptr);
  std::vector<float> embeddings(expected.size());
  std::vector<uint8_t> keep(tokens);
  const auto encode = [&](const Ids* selected) {
    const focus_buffer mask{keep.data(), keep.size(), FOCUS_HOST};
    encoder.encode({pixels.data(), pixels.size(), FOCUS_HOST, grid[0], grid[1]},
                   Masking::checked_by(model.recipe),
                   {embeddings.data(), embeddings.size() * sizeof(float), FOCUS_HOST}, &mask,
                   selected);
  };
  encode(nullptr);
  const double shared = agreement(keep, expected_keep);
  if (keep != expected_keep) encode(&slots);  // embeddings are compared under one mask
  const Distance apart(embeddings, expected);
  const Bounds bounds = backend.precision == "fp32"   ? kFull
                        : backend.precision == "int8" ? kInt8
                                                      : kHalf;
  if (!(shared >= kLeastAgreement && apart.relative_error <= bounds.relative_error &&
        apart.cosine >= bounds.cosine))
    fail(100 * shared, "% of the kept tokens agree, and the embeddings have relative error ",
         apart.relative_error, ", cosine ", apart.cosine);
}

// Each graph starts from the source model's input, so that near-ties do not carry over.
void probe_decoder(const DecoderModel& model, const Backend& backend, const Npz& probe) {
  const Ids ids = probe.read<int32_t>("ids", {-1}).values, rows = mask_positions(model, ids);
  const Ids next_ids = probe.read<int32_t>("next_ids", {int64_t(ids.size())}).values;
  const std::vector<float> shift = probe.read<float>("shift", model.shift_shape()).values;
  const Port logits{"logits", {int64_t(rows.size()), model.vocabulary}};
  const std::vector<float> expected_logits = probe.read<float>(logits.name, logits.shape).values;

  Decoder decoder(model, backend, nullptr);
  const auto compare = [&](const Port& result) {
    const std::string gain = result.name + "_gain";
    const double allowed =
        most_error(backend.precision, probe.has(gain) ? probe.read<float>(gain, {}).values[0] : 0);
    const std::vector<float> expected = probe.read<float>(result.name, result.shape).values;
    const double error = Distance(decoder.workspace.read<float>(result), expected).relative_error;
    if (!(error <= allowed))
      fail(result.name, ": relative error ", error, ", of ", allowed, " allowed");
  };
  if (model.image_tokenizer) {
    const Array<uint8_t> pixels = probe.read<uint8_t>("pixels", {-1, -1, 3});
    const Size size{pixels.shape[1], pixels.shape[0]};
    const std::vector<Port> outputs = image_tokenizer_ports(*model.image_tokenizer, size).outputs;
    const Ids expected = probe.read<int32_t>("codes", outputs[0].shape).values;
    const Ids codes = decoder.tokenize(pixels.values, size);
    compare(outputs[1]);  // a code flips where two are nearly as close, so this is the fine check
    const double same = std::inner_product(codes.begin(), codes.end(), expected.begin(), 0.0,
                                           std::plus(), std::equal_to());
    if (same < kLeastAgreement * double(codes.size()))
      fail("codes: ", same, " of ", codes.size(), " agree");
  }
  decoder.workspace.finish([&] {
    const DecoderSizes sizes =
        decoder.start(ids, rows, rows, shift, {model, focus_default_decode_options(), false});
    decoder.forward(sizes);
    compare(logits);
    compare({"activations", {model.layers, model.heads * model.head_size}});
    decoder.workspace.write("logits", expected_logits);
    decoder.commit(sizes, std::inner_product(ids.begin(), ids.end(), next_ids.begin(), 0,
                                             std::plus(), std::not_equal_to()));
    if (decoder.workspace.read<int32_t>({"ids", {sizes.length}}) != next_ids)
      fail("sampler: commits other tokens");
  });
}

}  // namespace

Backend proven(const Folder& folder, Backend backend) {
  const Manifest& manifest = folder.manifest;
  if (!manifest.integers.empty()) {
    backend.description.insert(backend.description.rfind(", ") + 2, manifest.integers + " and ");
    backend.precision = manifest.integers;  // the coarsest in use
  }
  check_once(text("probe ", backend.description, " ", manifest.json), [&] {
    const Npz probe(folder.path / kProbe);
    const Owned on_gpu = backend.enter();
    try {
      manifest.encoder ? probe_encoder(manifest, backend, probe)
                       : probe_decoder(*manifest.decoder, backend, probe);
    } catch (const std::exception& error) {
      const auto* ours = dynamic_cast<const Error*>(&error);
      const int32_t kind = !ours                              ? FOCUS_FAILURE
                           : ours->kind == FOCUS_BAD_ARGUMENT ? FOCUS_BAD_FILE
                                                              : ours->kind;
      throw Error(kind, text("The probe failed on ", backend.description, ": ", error.what()));
    }
  });
  return backend;
}

}  // namespace libfocus
