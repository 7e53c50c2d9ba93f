// One interface over every backend: graphs that threads share, run on one context's device.

#pragma once

#include <map>
#include <memory>
#include <optional>

#include "backends/selection.h"
#include "formats/folder.h"

namespace libfocus {

enum class Type { kFloat, kInt32, kInt64, kUint8, kBool };
enum class Memory { kHost = FOCUS_HOST, kDevice = FOCUS_DEVICE };

// The manifest's graphs take and give fixed names, and each name has one type.
struct Port {
  std::string name;
  Shape shape;

  Type type() const;
  size_t bytes() const;
  bool operator==(const Port& other) const { return name == other.name && shape == other.shape; }
};

struct Tensor : Port {
  void* data;

  // A backend calls this, so that a damaged manifest never gets past a buffer's end.
  void require_shape(const Shape& found) const;
};

using Tensors = std::vector<Tensor>;
using Owned = std::shared_ptr<void>;

// Where one context's tensors are. Work is done in order, and at the latest by `wait`.
class Device {
 public:
  virtual ~Device() = default;

  virtual Owned allocate(size_t bytes) = 0;
  // A source in the host's memory may change as soon as this returns.
  virtual void copy_in(void* to, const void* from, size_t bytes, Memory source) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void check_pointer(const void* pointer, Memory memory) const = 0;
  virtual void select(const SelectionSizes& sizes, const SelectionData& data) = 0;
  virtual size_t scratch_to_select(const SelectionSizes&) const { return 0; }
  // If it `repeats` the last work exactly, a recording of that may run in its place.
  virtual void run(const std::function<void()>& work, bool /*repeats*/) { work(); }
  virtual void wait() {}
  virtual void* stream() const { return nullptr; }
};

// One graph, for one context.
class Runner {
 public:
  using Scratch = std::function<void*(size_t bytes)>;

  virtual ~Runner() = default;
  // The device is idle.
  virtual void bind(const Tensors& inputs, const Tensors& outputs, const Scratch& scratch) = 0;
  virtual void run(void* stream) = 0;
};

// Loaded once. It outlives its runners.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual std::unique_ptr<Runner> runner() = 0;
};

struct Backend {
  std::string description, precision;
  std::optional<int> gpu;
  bool captures;  // its runs can be recorded as CUDA graphs
  std::map<std::string, std::shared_ptr<Graph>> graphs;

  // The thread uses this backend's GPU for as long as the result lives.
  Owned enter() const;
  std::unique_ptr<Device> open_device(void* stream) const;
};

}  // namespace libfocus
