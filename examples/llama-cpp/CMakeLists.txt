cmake_minimum_required(VERSION 3.22)
project(focus-llama CXX)

find_package(focus 0.1 REQUIRED)
find_package(llama REQUIRED)

add_executable(focus-llama main.cpp language_model.cpp)
target_compile_options(focus-llama PRIVATE -Wall -Wextra -Wpedantic)
target_include_directories(focus-llama PRIVATE ../../runtime/examples)  # for arguments.h
target_link_libraries(focus-llama PRIVATE focus::focus llama)
