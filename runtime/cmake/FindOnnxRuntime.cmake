# Its release archives, conda-forge and a build from source each put the headers elsewhere.
find_path(OnnxRuntime_INCLUDE_DIR onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(OnnxRuntime_LIBRARY onnxruntime)

# conda-forge's build needs the newer libstdc++ beside it, and a process can have only one.
get_filename_component(OnnxRuntime_LIBRARY_DIR "${OnnxRuntime_LIBRARY}" DIRECTORY)
if(EXISTS ${OnnxRuntime_LIBRARY_DIR}/libstdc++.so.6 AND EXISTS ${OnnxRuntime_LIBRARY_DIR}/../conda-meta)
  set(OnnxRuntime_STDLIB ${OnnxRuntime_LIBRARY_DIR}/libstdc++.so.6)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(OnnxRuntime
  REQUIRED_VARS OnnxRuntime_LIBRARY OnnxRuntime_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Install its C++ package, and give that folder as -DOnnxRuntime_ROOT=DIR.")
