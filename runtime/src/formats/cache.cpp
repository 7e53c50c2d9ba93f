#include "formats/cache.h"

#include <cstdlib>
#include <fstream>

#include "formats/files.h"

namespace libfocus {
namespace {

// Empty for a service that has no home.
fs::path cache_folder() {
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (cache && *cache) return fs::path(cache) / "focus-export";
  return home && *home ? fs::path(home) / ".cache/focus-export" : "";
}

}  // namespace

void check_once(const std::string& key, const std::function<void()>& check) {
  const fs::path folder = cache_folder(), mark = folder / sha256_of_text("libfocus " + key);
  if (folder.empty()) return check();
  std::error_code ignored;  // a device's home folder may be read-only
  if (fs::exists(mark, ignored)) return;
  check();
  fs::create_directories(folder, ignored);
  std::ofstream{mark};
}

}  // namespace libfocus
