# The library's sources under a sanitizer, with doubles in place of CUDA and TensorRT.
cmake_minimum_required(VERSION 3.22)
project(sanitized C CXX)
set(SANITIZE address,undefined CACHE STRING "What -fsanitize gets")
set(runtime ${PROJECT_SOURCE_DIR}/../../../runtime)
include(${runtime}/cmake/Core.cmake)

add_compile_options(-g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all -Werror)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${SANITIZE})

set(backends ${runtime}/src/backends)
add_library(focus OBJECT ${backends}/absent.cpp)
focus_add_core(focus)
target_include_directories(focus PUBLIC ${runtime}/include)
set_source_files_properties(${runtime}/src/images/resampling.cpp PROPERTIES COMPILE_OPTIONS -O1)

if(SANITIZE MATCHES fuzzer)
  add_executable(fuzz fuzz.cpp)
  target_include_directories(fuzz PRIVATE ${runtime}/src)
  target_compile_features(fuzz PRIVATE cxx_std_17)
  target_link_libraries(fuzz PRIVATE focus)
  target_link_directories(fuzz PRIVATE ${OnnxRuntime_LIBRARY_DIR})  # libFuzzer names libstdc++ first
  return()
endif()

target_sources(focus PRIVATE
  ${backends}/cuda.cpp ${backends}/tensorrt.cpp ${backends}/tensorrt_builder.cpp
  doubles/cuda.cpp doubles/onnxruntime.cpp doubles/tensorrt.cpp ../../support/cuda_shim.cpp)
target_compile_definitions(focus PRIVATE FOCUS_HAS_CUDA FOCUS_HAS_TENSORRT)
target_include_directories(focus PUBLIC doubles)
target_link_options(focus PUBLIC LINKER:--wrap=OrtGetApiBase)
# The shim switches stacks, which no sanitizer follows.
set_source_files_properties(../../support/cuda_shim.cpp PROPERTIES
  COMPILE_DEFINITIONS "__CUDA_ARCH__=800;KERNELS=\"${backends}/selection.cu\""
  COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fno-strict-aliasing;-Wno-unknown-pragmas")

add_executable(host ../consumer/host.cpp)
target_compile_definitions(host PRIVATE HOST_HAS_CUDA HOST_HAS_DOUBLES)
target_compile_features(host PRIVATE cxx_std_17)
target_link_libraries(host PRIVATE focus)
add_executable(misuse ../consumer/misuse.c)
target_link_libraries(misuse PRIVATE focus)
