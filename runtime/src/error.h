// Errors that a user can act on. Each message gives the cause, and any remedy.

#pragma once

#include <functional>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "focus.h"

namespace libfocus {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());  // not the host's
  (stream << ... << parts);
  return stream.str();
}

struct Error : std::runtime_error {
  Error(int32_t error_kind, const std::string& message)
      : std::runtime_error(message), kind(error_kind) {}
  int32_t kind;
};

template <int32_t kKind>
struct ErrorOfKind : Error {
  template <class... Parts>
  explicit ErrorOfKind(const Parts&... parts) : Error(kKind, text(parts...)) {}
};

using BadArgument = ErrorOfKind<FOCUS_BAD_ARGUMENT>;
using BadFile = ErrorOfKind<FOCUS_BAD_FILE>;
using Unavailable = ErrorOfKind<FOCUS_UNAVAILABLE>;  // `auto` moves on to the next backend
using Mismatch = ErrorOfKind<FOCUS_MISMATCH>;
using Failure = ErrorOfKind<FOCUS_FAILURE>;

using Warn = std::function<void(const std::string&)>;

}  // namespace libfocus
