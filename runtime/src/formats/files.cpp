#include "formats/files.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <memory>
#include <random>
#include <vector>

#include "error.h"

namespace libfocus {
namespace {

struct Close {
  void operator()(FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<FILE, Close>;

std::string reason() { return std::generic_category().message(errno); }

File open_to_read(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error))  // opening a pipe would wait for ever
    throw BadFile("Cannot read ", path, ": ", error ? error.message() : "it is not a file", ".");
  File file(std::fopen(path.c_str(), "rbe"));
  if (!file) throw BadFile("Cannot read ", path, ": ", reason(), ".");
  return file;
}

size_t read_some(const File& file, const fs::path& path, char* into, size_t most) {
  const size_t size = std::fread(into, 1, most, file.get());
  if (std::ferror(file.get())) throw BadFile("Cannot read ", path, ": ", reason(), ".");
  return size;
}

class Sha256 {
 public:
  Sha256() { check(state_ && EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr)); }
  void add(std::string_view part) {
    check(EVP_DigestUpdate(state_.get(), part.data(), part.size()));
  }
  std::string hex() {
    unsigned char digest[32];
    check(EVP_DigestFinal_ex(state_.get(), digest, nullptr));
    std::string digits;
    for (const unsigned byte : digest) digits += text(std::hex, byte / 16, byte % 16);
    return digits;
  }

 private:
  static void check(bool succeeded) {
    if (!succeeded) throw Failure("OpenSSL cannot compute SHA-256.");
  }
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string read_file(const fs::path& path, size_t most_bytes) {
  const File file = open_to_read(path);
  const size_t size = fs::file_size(path);
  if (size > most_bytes) throw BadFile(path, " is above the limit of ", most_bytes >> 20, " MiB.");
  std::string content(size, '\0');
  content.resize(read_some(file, path, content.data(), size));
  return content;
}

void replace_file(const fs::path& path, std::string_view content) {
  const fs::path partial = path.parent_path() / text(".", path.filename().string(), ".", std::hex,
                                                     std::random_device()(), ".partial");
  const File file(std::fopen(partial.c_str(), "wbxe"));
  if (file && std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
      std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0 &&
      std::rename(partial.c_str(), path.c_str()) == 0)
    return;
  const Failure failure("Cannot write ", path, ": ", reason(), ".");
  if (file) std::remove(partial.c_str());
  throw failure;
}

std::string sha256_of_text(std::string_view content) {
  Sha256 hash;
  hash.add(content);
  return hash.hex();
}

std::string sha256_of_file(const fs::path& path) {
  const File file = open_to_read(path);
  Sha256 hash;
  std::vector<char> block(1 << 18);
  while (const size_t size = read_some(file, path, block.data(), block.size()))
    hash.add({block.data(), size});
  return hash.hex();
}

MappedFile::MappedFile(const fs::path& path) {
  const File file = open_to_read(path);
  size = fs::file_size(path);
  data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (data == MAP_FAILED) throw Failure("Cannot map ", path, ": ", reason(), ".");
}

MappedFile::~MappedFile() { munmap(data, size); }

}  // namespace libfocus
