// The user's cache of checks that have passed. Losing it only costs time.

#pragma once

#include <functional>
#include <string>

namespace libfocus {

// Runs `check`, which throws on a fault, unless it has passed under this key before.
void check_once(const std::string& key, const std::function<void()>& check);

}  // namespace libfocus
