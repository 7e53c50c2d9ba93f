#include "formats/folder.h"

#include <sys/stat.h>

#include "formats/cache.h"

namespace libfocus {
namespace {

// A file that has matched is read again only when its identity or times have changed.
void check_file(const fs::path& file, const FileRecord& expected) {
  struct stat status;
  if (stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode))
    throw BadFile(file, " is missing. Copy the whole engine folder, or export it again.");
  const auto moment = [](const timespec& time) { return text(time.tv_sec, ".", time.tv_nsec); };
  const std::string key =
      text(expected.sha256, " ", expected.size, " ", status.st_dev, " ", status.st_ino, " ",
           status.st_size, " ", moment(status.st_mtim), " ", moment(status.st_ctim));
  check_once(key, [&] {
    if (status.st_size != expected.size || sha256_of_file(file) != expected.sha256)
      throw BadFile(file, " does not match its checksum. Copy or export the folder again.");
  });
}

}  // namespace

Folder open_folder(const fs::path& path) {
  Folder folder{path, read_manifest(path)};
  for (const auto& [name, record] : folder.manifest.files) check_file(path / name, record);
  return folder;
}

}  // namespace libfocus
