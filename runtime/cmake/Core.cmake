# What every build of the library has. The tests' sanitized builds use it too.

list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
find_package(OnnxRuntime REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(JPEG REQUIRED)
find_package(PNG 1.6.32 REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(FocusFormats REQUIRED IMPORTED_TARGET libexif libwebpdemux libwebp libzip)

set(FOCUS_WARNINGS -Wall -Wextra -Wpedantic)

function(focus_add_core target)
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH root)
  file(GLOB sources CONFIGURE_DEPENDS
       ${root}/src/*.cpp ${root}/src/formats/*.cpp ${root}/src/images/*.cpp ${root}/src/pipelines/*.cpp)
  target_sources(${target} PRIVATE
    ${sources} ${root}/src/backends/backend.cpp ${root}/src/backends/onnxruntime.cpp)
  target_include_directories(${target} PRIVATE ${root}/include ${root}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${OnnxRuntime_INCLUDE_DIR})
  target_compile_features(${target} PRIVATE cxx_std_17)
  # A fused multiply-add rounds the resampling weights otherwise than Pillow's x86 builds do.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${FOCUS_WARNINGS};-ffp-contract=off>")
  target_link_libraries(${target} PRIVATE
    ${OnnxRuntime_LIBRARY} nlohmann_json::nlohmann_json OpenSSL::Crypto JPEG::JPEG PNG::PNG
    PkgConfig::FocusFormats Threads::Threads)
  target_link_libraries(${target} PUBLIC ${OnnxRuntime_STDLIB})
endfunction()
