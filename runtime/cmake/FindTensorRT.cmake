# In the system's folders, as on a Jetson, or in the unpacked SDK at TensorRT_ROOT.
find_path(TensorRT_INCLUDE_DIR NvOnnxParser.h)
find_library(TensorRT_LIBRARY nvinfer)
find_library(TensorRT_PARSER_LIBRARY nvonnxparser)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(TensorRT
  REQUIRED_VARS TensorRT_LIBRARY TensorRT_PARSER_LIBRARY TensorRT_INCLUDE_DIR)
