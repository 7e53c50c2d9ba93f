// A user's question, checked and trimmed as in Python.

#pragma once

#include "formats/manifest.h"

namespace libfocus {

// With the template's text on either side. Refuses what is too long, or not UTF-8.
std::string in_its_place(std::string_view question, const Question& around);

}  // namespace libfocus
