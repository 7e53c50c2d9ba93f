cmake_minimum_required(VERSION 3.22)
project(focus VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Run focus-export's engine folders from C and C++")

option(FOCUS_CUDA "The GPU backends, if CUDA is found" ON)
option(FOCUS_TENSORRT "The TensorRT backend, if it and CUDA are found" ON)
option(FOCUS_OPENVINO "The OpenVINO backend, if it is found" ON)
option(FOCUS_EXAMPLES "focus-encode, focus-generate and focus-build" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/Core.cmake)

add_library(focus SHARED src/backends/absent.cpp)
add_library(focus::focus ALIAS focus)
focus_add_core(focus)
set_source_files_properties(src/images/resampling.cpp PROPERTIES  # its loops have to be vectorized
  COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
target_compile_features(focus INTERFACE cxx_std_17)
target_include_directories(focus INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(focus PRIVATE
  LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# A cross linker looks for the library's own needs only under its sysroot.
target_link_options(focus INTERFACE $<BUILD_INTERFACE:LINKER:-rpath-link,${OnnxRuntime_LIBRARY_DIR}>)
set_target_properties(focus PROPERTIES
  VERSION 1.0.0 SOVERSION 1  # of the ABI
  INSTALL_RPATH_USE_LINK_PATH ON)

set(backends onnxruntime)
macro(add_backend name definition)
  list(APPEND backends ${name})
  set_property(SOURCE src/backends/absent.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${definition})
  target_sources(focus PRIVATE ${ARGN})
endmacro()

if(FOCUS_OPENVINO)
  find_package(OpenVINO 2026.2 QUIET COMPONENTS Runtime)
  if(OpenVINO_FOUND)
    add_backend(openvino FOCUS_HAS_OPENVINO src/backends/openvino.cpp)
    target_link_libraries(focus PRIVATE openvino::runtime)
  endif()
endif()

if(FOCUS_CUDA AND NOT CMAKE_CROSSCOMPILING)  # JetPack leaves nvcc off the PATH
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin)
endif()
if(FOCUS_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # 87 is Jetson Orin. GPUs after 90 compile its PTX at first use.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 87-real 90)
  endif()
  enable_language(CUDA)
  add_backend(cuda FOCUS_HAS_CUDA src/backends/cuda.cpp src/backends/selection.cu)
  # CUDA's runtime is linked in, so the library also loads where there is no GPU.
  set_target_properties(focus PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(focus SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

  if(FOCUS_TENSORRT)
    find_package(TensorRT QUIET)
    if(TensorRT_FOUND)
      add_backend(tensorrt FOCUS_HAS_TENSORRT
                  src/backends/tensorrt.cpp src/backends/tensorrt_builder.cpp)
      target_include_directories(focus SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR})
      target_link_libraries(focus PRIVATE ${TensorRT_LIBRARY} ${TensorRT_PARSER_LIBRARY})
    endif()
  endif()
endif()
list(JOIN backends ", " backends)
message(STATUS "libfocus backends: ${backends}")

if(FOCUS_EXAMPLES)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  foreach(example focus-encode focus-generate focus-build)
    add_executable(${example} examples/${example}.cpp)
    target_compile_features(${example} PRIVATE cxx_std_17)
    target_compile_options(${example} PRIVATE ${FOCUS_WARNINGS})
    target_link_libraries(${example} PRIVATE focus)
    set_target_properties(${example} PROPERTIES
      INSTALL_RPATH $ORIGIN/${bin_to_lib} INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${example})
  endforeach()
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/focus)
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
if(OnnxRuntime_STDLIB)
  set(pc_stdlib "${OnnxRuntime_STDLIB} -Wl,-rpath,${OnnxRuntime_LIBRARY_DIR}")
endif()
configure_file(cmake/focus.pc.in focus.pc @ONLY)
write_basic_package_version_file(focusConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS focus EXPORT focus)
install(EXPORT focus NAMESPACE focus:: FILE focusConfig.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/focusConfigVersion.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/focus.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES include/focus.h include/focus.hpp TYPE INCLUDE)
