// NumPy's archives, as the probe uses them.

#pragma once

#include <cstring>
#include <map>

#include "formats/files.h"
#include "shape.h"

namespace libfocus {

template <class T>
struct Array {
  Shape shape;
  std::vector<T> values;
};

class Npz {
 public:
  explicit Npz(const fs::path& path);

  bool has(const std::string& name) const { return members_.count(name + ".npy"); }

  // T is uint8_t, int32_t or float. A size of -1 in `shape` admits any.
  template <class T>
  Array<T> read(const std::string& name, const Shape& shape) const;

 private:
  fs::path path_;
  std::map<std::string, std::string> members_;
};

}  // namespace libfocus
