#include "formats/json.h"

#include <nlohmann/json.hpp>

namespace libfocus {
namespace {

constexpr int kMostDepth = 32;  // copying or writing a document recurses

// Calls `visit(token, depth)` for each string, and each other character that is not white space.
// A bracket has the depth of what is outside it.
template <class Visit>
void scan(std::string_view source, const Visit& visit) {
  int depth = 0;
  for (size_t start = 0, end; start < source.size(); start = end + 1) {
    const char first = source[end = start];
    if (first == ' ' || first == '\t' || first == '\r' || first == '\n') continue;
    if (first == '"')
      for (++end; end < source.size() && source[end] != '"'; ++end) end += source[end] == '\\';
    depth -= first == '}' || first == ']';
    visit(source.substr(start, end - start + 1), depth);
    depth += first == '{' || first == '[';
  }
}

}  // namespace

Json Json::parse(std::string_view source) {
  scan(source, [](std::string_view token, int depth) {
    if (depth > kMostDepth) throw JsonFault("it is nested too deeply");
    if (token[0] == '\0') throw JsonFault("it has a zero byte");  // where the parser would stop
  });
  try {
    return {std::make_shared<nlohmann::json>(nlohmann::json::parse(source)), "$"};
  } catch (const nlohmann::json::parse_error& error) {
    throw JsonFault(text("it is not JSON in UTF-8 (byte ", error.byte, ")"));
  } catch (const nlohmann::json::out_of_range&) {
    throw JsonFault("a number is too large");
  }
}

void Json::require(bool holds, const std::string& expected) const {
  if (!holds) throw JsonFault(text("expected ", expected, " at ", place_));
}

std::optional<Json> Json::find(const std::string& key) const {
  require(value_->is_object(), "an object");
  const auto member = value_->find(key);
  if (member == value_->end() || member->is_null()) return {};
  return Json({value_, &*member}, place_ + "." + key);
}

Json Json::operator[](const std::string& key) const {
  const std::optional<Json> member = find(key);
  require(member.has_value(), "`" + key + "`");
  return *member;
}

std::vector<std::string> Json::keys() const {
  require(value_->is_object(), "an object");
  std::vector<std::string> keys;
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

std::vector<Json> Json::items(size_t least, size_t most) const {
  require(value_->is_array(), "an array");
  require(least <= value_->size() && value_->size() <= most, "another number of items");
  std::vector<Json> items;
  for (const nlohmann::json& item : *value_)
    items.push_back({{value_, &item}, place_ + "[" + std::to_string(items.size()) + "]"});
  return items;
}

bool Json::boolean() const {
  require(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

int64_t Json::integer(int64_t least, int64_t most) const {
  // As a double, so that an unsigned number cannot wrap into the range.
  if (!value_->is_number_integer() || number() < double(least) || number() > double(most))
    require(false, text("a whole number from ", least, " to ", most));
  return value_->get<int64_t>();
}

double Json::number() const {
  require(value_->is_number(), "a number");
  return value_->get<double>();
}

std::vector<double> Json::numbers() const {
  require(value_->is_array(), "an array");
  std::vector<double> numbers;
  for (const nlohmann::json& item : *value_) {
    require(item.is_number(), "numbers");
    numbers.push_back(item.get<double>());
  }
  return numbers;
}

std::string Json::string() const {
  require(value_->is_string(), "a string");
  return value_->get<std::string>();
}

std::string Json::one_of(std::initializer_list<const char*> choices) const {
  const std::string given = string();
  std::string listed;
  for (const char* choice : choices) {
    if (given == choice) return given;
    listed += text(listed.empty() ? "one of " : ", ", choice);
  }
  throw JsonFault(text("expected ", listed, " at ", place_));
}

std::string compact(std::string_view document) {
  if (document.substr(0, 3) == "\xEF\xBB\xBF") document.remove_prefix(3);
  std::string tokens;
  scan(document, [&](std::string_view token, int) { tokens += token; });
  return tokens;
}

std::string compact_member(std::string_view document, std::string_view key) {
  const std::string quoted = text('"', key, '"');
  std::string member;
  std::string_view previous;
  bool inside = false;
  scan(document, [&](std::string_view token, int depth) {
    inside &= depth > 1 || (depth == 1 && token != ",");
    if (inside) member += token;
    inside |= depth == 1 && token == ":" && previous == quoted;
    previous = token;
  });
  return member;
}

int read_format_version(const Json& document, const std::string& file, int newest) {
  const int64_t version = document["format_version"].integer(1, INT32_MAX);
  if (version > newest)
    throw BadFile(file, " has format version ", version, ", and this release reads up to ", newest,
                  ". Upgrade libfocus.");
  return int(version);
}

}  // namespace libfocus
