#include "pipelines/prompt.h"

#include "pipelines/decoder.h"

namespace libfocus {

Ids sequence_for(const DecoderModel& model, const Ids& codes, size_t columns, const Ids& question,
                 size_t length) {
  if (!model.layout)
    throw BadArgument(
        "This folder has no prompt layout, so it serves only focus_unmask. Export a checkpoint "
        "that "
        "has its tokenizer.json.");
  if (!mask_positions(model, question).empty())
    throw BadArgument("The question holds the mask's id, ", model.mask_id, ". Take it out.");
  Ids ids;
  const auto append = [&](const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); };
  for (const PromptPart& part : model.layout->prompt) {
    if (part.kind != PromptPart::kCodes)
      append(part.kind == PromptPart::kTokens ? part.ids : question);
    for (size_t n = 0; part.kind == PromptPart::kCodes && n < codes.size(); ++n) {
      ids.push_back(codes[n] + part.offset);
      if ((n + 1) % columns == 0) append(part.ids);
    }
  }
  ids.insert(ids.end(), length, model.mask_id);
  append(model.layout->closing);
  check_length(model, ids.size());
  return ids;
}

}  // namespace libfocus
