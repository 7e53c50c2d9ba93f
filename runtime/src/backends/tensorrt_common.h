// What TensorRT's runtime and builder share: the logger, and shapes.

#pragma once

#include <NvInfer.h>

#include <algorithm>
#include <utility>

#include "shape.h"

static_assert(NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= 1003,
              "TensorRT 10.3 or later is needed");

namespace libfocus {

// TensorRT reports a failure by returning false or null, and gives the reason to its logger.
class TensorRtLog : public nvinfer1::ILogger {
 public:
  // TensorRT keeps the first logger that it is given for the life of the process.
  static TensorRtLog& get() {
    static TensorRtLog* const log = new TensorRtLog;
    return *log;
  }

  template <class Result, class... Parts>
  static Result check(Result result, const Parts&... action) {
    const std::string reasons = std::exchange(reasons_, {});
    if (!result) throw Failure("TensorRT cannot ", action..., ".", reasons);
    return result;
  }

  void log(Severity severity, const char* message) noexcept override try {
    if (severity <= Severity::kERROR && reasons_.size() < 4096) (reasons_ += "\n  ") += message;
  } catch (const std::bad_alloc&) {
  }

 private:
  static inline thread_local std::string reasons_;
};

inline nvinfer1::Dims dims_of(const Shape& shape) {
  nvinfer1::Dims dims{};
  dims.nbDims = int32_t(shape.size());
  std::copy(shape.begin(), shape.end(), dims.d);
  return dims;
}

}  // namespace libfocus
