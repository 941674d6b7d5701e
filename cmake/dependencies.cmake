# LibTorch is found by its files. Its own CMake package insists on a CUDA toolkit whenever the
# wheel was built with CUDA, which the default wheel is.
set(torch_hints "")
cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST environment_prefixes)
foreach(prefix IN LISTS CMAKE_PREFIX_PATH environment_prefixes)
  list(APPEND torch_hints "${prefix}" "${prefix}/../..") # the second for torch/share/cmake
endforeach()
if(Torch_DIR)
  list(PREPEND torch_hints "${Torch_DIR}/../../..")
endif()
find_path(TORCH_INCLUDE_DIR ATen/core/Tensor.h HINTS ${torch_hints} PATH_SUFFIXES include)
find_library(TORCH_CPU_LIBRARY torch_cpu HINTS ${torch_hints} PATH_SUFFIXES lib)
find_library(TORCH_C10_LIBRARY c10 HINTS ${torch_hints} PATH_SUFFIXES lib)
if(NOT TORCH_INCLUDE_DIR OR NOT TORCH_CPU_LIBRARY OR NOT TORCH_C10_LIBRARY)
  message(FATAL_ERROR "LibTorch 2.10 or later was not found. Add its folder to CMAKE_PREFIX_PATH; "
    "for a wheel that is the output of: python -c 'import torch; print(torch.utils.cmake_prefix_path)'")
endif()

# The wheel brings GCC's OpenMP runtime, and that copy is the one loaded. So link to it.
cmake_path(REPLACE_FILENAME TORCH_CPU_LIBRARY libgomp.so.1 OUTPUT_VARIABLE torch_gomp)
if(EXISTS "${torch_gomp}" AND NOT IS_SYMLINK "${torch_gomp}")
  set(OpenMP_gomp_LIBRARY "${torch_gomp}" CACHE FILEPATH "GCC's OpenMP runtime")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/packages.cmake")
add_library(meshtrain_torch INTERFACE)
target_include_directories(meshtrain_torch SYSTEM INTERFACE
  "${TORCH_INCLUDE_DIR}" "${TORCH_INCLUDE_DIR}/torch/csrc/api/include")
target_compile_definitions(meshtrain_torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(meshtrain_torch INTERFACE
  "${TORCH_CPU_LIBRARY}" "${TORCH_C10_LIBRARY}" OpenMP::OpenMP_CXX Threads::Threads)

find_package(CLI11 2.1 REQUIRED)
find_library(SENTENCEPIECE_LIBRARY sentencepiece REQUIRED)
find_library(SENTENCEPIECE_TRAIN_LIBRARY sentencepiece_train REQUIRED)
find_path(SENTENCEPIECE_INCLUDE_DIR sentencepiece_processor.h REQUIRED)

pkg_check_modules(parquet QUIET IMPORTED_TARGET parquet>=12)
if(NOT parquet_FOUND)
  message(STATUS "Apache Arrow was not found: this build will not read Parquet, Arrow or CSV")
endif()

# Optional. The wheel ships oneDNN's headers without its symbols, so look beside the library.
find_library(ONEDNN_LIBRARY dnnl)
if(ONEDNN_LIBRARY)
  cmake_path(GET ONEDNN_LIBRARY PARENT_PATH onednn_folder)
  find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp NO_DEFAULT_PATH
    HINTS "${onednn_folder}/../include" "${onednn_folder}/../../include")
endif()
if(NOT ONEDNN_INCLUDE_DIR)
  message(STATUS "oneDNN was not found: GEMMs on AMX go through LibTorch, which is slower")
endif()
