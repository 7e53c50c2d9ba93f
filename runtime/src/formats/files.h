// Read, hash and replace whole files.

#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace libfocus {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path, size_t most_bytes);

// The file appears whole or not at all, also across a loss of power.
void replace_file(const fs::path& path, std::string_view content);

std::string sha256_of_text(std::string_view content);
std::string sha256_of_file(const fs::path& path);

// For files of gigabytes, which then need no copy in memory.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  void* data;
  size_t size;
};

}  // namespace libfocus
