# A user's project, which knows only the installed library.
cmake_minimum_required(VERSION 3.22)
project(consumer C CXX)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

find_package(focus 0.1 REQUIRED)
find_package(Threads REQUIRED)
add_executable(host host.cpp)
target_compile_features(host PRIVATE cxx_std_17)
target_link_libraries(host PRIVATE focus::focus Threads::Threads)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(host PRIVATE HOST_HAS_CUDA)
  target_link_libraries(host PRIVATE CUDA::cudart_static)
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(Focus REQUIRED IMPORTED_TARGET focus)
add_executable(misuse misuse.c)
set_target_properties(misuse PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(misuse PRIVATE PkgConfig::Focus)
