cmake_minimum_required(VERSION 3.25)
project(own_model LANGUAGES CXX)

set(MESHTRAIN_URL "" CACHE STRING "A git URL to build meshtrain from, in place of an installed one")
if(MESHTRAIN_URL)
  include(FetchContent)
  FetchContent_Declare(meshtrain GIT_REPOSITORY "${MESHTRAIN_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(meshtrain)
elseif(NOT TARGET meshtrain::commands)
  find_package(meshtrain 0.1 REQUIRED)
endif()

add_executable(own_model main.cpp)
target_link_libraries(own_model PRIVATE meshtrain::commands)
