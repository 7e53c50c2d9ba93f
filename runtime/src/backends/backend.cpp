#include "backends/backend.h"

#include <algorithm>
#include <cstring>

#include "backends/cuda.h"

namespace libfocus {
namespace {

class CpuDevice : public Device {
 public:
  explicit CpuDevice(const Backend& backend) {
    if (backend.graphs.count(kSelection)) selection_ = backend.graphs.at(kSelection)->runner();
  }

  Owned allocate(size_t bytes) override {
    static constexpr std::align_val_t kCacheLine{64};
    return {operator new(bytes, kCacheLine), [](void* data) { operator delete(data, kCacheLine); }};
  }
  void copy_in(void* to, const void* from, size_t bytes, Memory) override { copy(to, from, bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

  void check_pointer(const void*, Memory memory) const override {
    if (memory == Memory::kDevice)
      throw BadArgument("FOCUS_DEVICE needs a GPU backend, and this engine runs on the CPU.");
  }

  // A CPU takes one tile at a time.
  void select(const SelectionSizes& sizes, const SelectionData& data) override {
    int64_t count = sizes.count;
    selection_->bind({{{"importance", {sizes.tokens}}, data.importance},
                      {{"features", {sizes.tokens, sizes.width}}, data.features},
                      {{"count", {1}}, &count}},
                     {{{"slots", {count + sizes.has_cls}}, data.slots}}, {});
    selection_->run(nullptr);
  }

 private:
  std::unique_ptr<Runner> selection_;
};

}  // namespace

Type Port::type() const {
  const auto is_among = [&](std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  if (is_among({"keep", "invert", "present", "answer"})) return Type::kBool;
  if (is_among({"slots", "keys", "grid", "windows", "codes", "ids", "next_ids", "rows", "next_rows",
                "counts", "start", "fresh", "record"}))
    return Type::kInt32;
  return name == "pixels" ? Type::kUint8 : name == "count" ? Type::kInt64 : Type::kFloat;
}

size_t Port::bytes() const {
  constexpr size_t kSizes[] = {4, 4, 8, 1, 1};
  return elements(shape) * kSizes[int(type())];
}

void Tensor::require_shape(const Shape& found) const {
  if (found != shape)
    throw BadFile("A graph gives `", name, "` as ", show(found), " and the manifest as ",
                  show(shape), ", so the folder is damaged. Copy or export it again.");
}

Owned Backend::enter() const { return gpu ? use_gpu(*gpu) : nullptr; }

std::unique_ptr<Device> Backend::open_device(void* stream) const {
  if (gpu) return open_cuda_device(stream, captures);
  if (stream) throw BadArgument("A stream needs a GPU backend, and this engine runs on the CPU.");
  return std::make_unique<CpuDevice>(*this);
}

}  // namespace libfocus
