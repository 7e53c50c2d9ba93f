// Fill in a family's prompt layout, which the manifest gives as data.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

// The prompt, `length` masks and the closing tokens. `codes` has rows of `columns`.
Ids sequence_for(const DecoderModel& model, const Ids& codes, size_t columns, const Ids& question,
                 size_t length);

}  // namespace libfocus
