// Typed reading of JSON, with faults that say where they are.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"

namespace libfocus {

// A reader turns this into a BadFile with the file's name and the remedy.
struct JsonFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Json {
 public:
  static Json parse(std::string_view source);

  Json operator[](const std::string& key) const;
  std::optional<Json> find(const std::string& key) const;  // empty if absent or null
  std::vector<std::string> keys() const;
  std::vector<Json> items(size_t least = 0, size_t most = SIZE_MAX) const;

  bool boolean() const;
  int64_t integer(int64_t least, int64_t most) const;
  double number() const;
  std::vector<double> numbers() const;
  std::string string() const;
  std::string one_of(std::initializer_list<const char*> choices) const;

  void require(bool holds, const std::string& expected) const;

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string place)
      : value_(std::move(value)), place_(std::move(place)) {}

  std::shared_ptr<const nlohmann::json> value_;  // keeps its whole document alive
  std::string place_;
};

// A document without the white space between its tokens.
std::string compact(std::string_view document);

// The text of a top-level object's member, without the white space between its tokens.
std::string compact_member(std::string_view document, std::string_view key);

// Read first, so that a newer file is not called damaged.
int read_format_version(const Json& document, const std::string& file, int newest);

}  // namespace libfocus
