#include "pipelines/question.h"

#include <algorithm>

namespace libfocus {
namespace {

constexpr size_t kMostCharacters = 1 << 20;

// Those of Python's str.strip, which chat templates trim with.
bool is_space(char32_t code) {
  constexpr std::u32string_view kOthers = U"\x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (0x09 <= code && code <= 0x0D) || (0x1C <= code && code <= 0x20) ||
         (0x2000 <= code && code <= 0x200A) || kOthers.find(code) != kOthers.npos;
}

// Reads the character at `place`, and moves past it.
char32_t next_character(std::string_view question, size_t& place) {
  constexpr char32_t kLeast[] = {0x80, 0x800, 0x10000};  // below these, fewer bytes would do
  const size_t start = place;
  const uint8_t lead = question[place++];
  if (lead < 0x80) return lead;
  const size_t more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
  char32_t code = lead & (0x3F >> more);
  while (place <= start + more && place < question.size() && (question[place] & 0xC0) == 0x80)
    code = code << 6 | (question[place++] & 0x3F);
  if (lead < 0xC0 || lead > 0xF7 || place <= start + more || code < kLeast[more - 1] ||
      code > 0x10FFFF || (0xD800 <= code && code <= 0xDFFF))
    throw BadArgument("The question is not UTF-8 at byte ", start, ".");
  return code;
}

}  // namespace

std::string in_its_place(std::string_view question, const Question& around) {
  size_t first = question.size(), end = 0;
  for (size_t place = 0, characters = 0; place < question.size();) {
    if (++characters > kMostCharacters)
      throw BadArgument("A question has up to ", kMostCharacters, " characters. Shorten it.");
    const size_t start = place;
    if (is_space(next_character(question, place)) && around.trim) continue;
    first = std::min(first, start);
    end = place;
  }
  return text(around.before, end ? question.substr(first, end - first) : "", around.after);
}

}  // namespace libfocus
