#include "formats/npz.h"

#include <zip.h>

#include <algorithm>
#include <memory>

namespace libfocus {
namespace {

constexpr zip_uint64_t kMostBytes = 1 << 28;

template <class T>
constexpr const char* kTypeCode = std::is_floating_point_v<T> ? "<f4"
                                  : sizeof(T) == 1            ? "|u1"
                                                              : "<i4";

// The numbers of a header's `'shape': (2, 3)`.
Shape shape_in(const std::string& header) {
  std::istringstream numbers(header.substr(header.find('(') + 1));
  numbers.imbue(std::locale::classic());
  Shape shape;
  for (int64_t size; numbers >> size; numbers.ignore()) shape.push_back(size);
  return shape;
}

}  // namespace

Npz::Npz(const fs::path& path) : path_(path) {
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(
      zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  const BadFile damaged(path, " is damaged. Export the folder again.");
  if (!archive) throw damaged;
  zip_uint64_t room = kMostBytes;
  zip_stat_t member;
  for (zip_uint64_t n = 0; zip_stat_index(archive.get(), n, 0, &member) == 0; ++n) {
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
        zip_fopen_index(archive.get(), n, 0), zip_fclose);
    if (!file || member.size > room) throw damaged;
    room -= member.size;
    std::string& content = members_[member.name] = std::string(member.size, '\0');
    if (zip_fread(file.get(), content.data(), member.size) != zip_int64_t(member.size))
      throw damaged;
  }
}

template <class T>
Array<T> Npz::read(const std::string& name, const Shape& shape) const {
  const BadFile unfit(path_, " has no `", name,
                      "` that fits the manifest, so one of them is damaged. ",
                      "Copy or export the folder again.");
  if (!has(name)) throw unfit;
  const std::string& content = members_.at(name + ".npy");
  constexpr size_t kPreamble = 10;  // the magic, the version and the header's length
  const size_t end = content.find('\n', kPreamble);
  if (end == content.npos) throw unfit;
  const std::string header = content.substr(kPreamble, end - kPreamble);
  Array<T> array{shape_in(header), {}};
  const auto admits = [](int64_t wanted, int64_t size) {
    return size > 0 && (wanted < 0 || wanted == size);
  };
  if (header.find(text("'descr': '", kTypeCode<T>, "', 'fortran_order': False")) == header.npos ||
      !std::equal(shape.begin(), shape.end(), array.shape.begin(), array.shape.end(), admits) ||
      content.size() - end - 1 != elements(array.shape) * sizeof(T))
    throw unfit;
  array.values.resize(elements(array.shape));
  std::memcpy(array.values.data(), &content[end + 1], array.values.size() * sizeof(T));
  return array;
}

template Array<uint8_t> Npz::read(const std::string&, const Shape&) const;
template Array<int32_t> Npz::read(const std::string&, const Shape&) const;
template Array<float> Npz::read(const std::string&, const Shape&) const;

}  // namespace libfocus
