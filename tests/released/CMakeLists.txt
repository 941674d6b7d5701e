# Builds a release's own programs against today's install. RELEASE is a folder with that release's
# apps/ and examples/ and none of its libraries' headers, and with one file that includes them all.
cmake_minimum_required(VERSION 3.25)
project(released LANGUAGES CXX)

find_package(meshtrain 0.1 REQUIRED)
find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources "${RELEASE}/apps/train/*.cpp")
add_executable(released_meshtrain ${sources})
target_include_directories(released_meshtrain PRIVATE "${RELEASE}")
target_compile_definitions(released_meshtrain PRIVATE MESHTRAIN_VERSION="released")
target_link_libraries(released_meshtrain PRIVATE meshtrain::trainer CLI11::CLI11)
target_precompile_headers(released_meshtrain PRIVATE <ATen/core/Tensor.h>)

add_library(every_header OBJECT "${RELEASE}/every_header.cpp")
target_link_libraries(every_header PRIVATE meshtrain::trainer)
