# Sets MESHTRAIN_WITH_CUDA, and with it the target meshtrain_cuda, which has the CUDA parts of
# LibTorch, cuBLASLt and NCCL's header.

set(MESHTRAIN_CUDA AUTO CACHE STRING "Build for NVIDIA GPUs: ON, OFF, or AUTO for where that can be done")
set(MESHTRAIN_WITH_CUDA OFF)
if(NOT MESHTRAIN_CUDA)
  return()
endif()

cmake_path(GET TORCH_CPU_LIBRARY PARENT_PATH torch_libraries)
find_library(TORCH_CUDA_LIBRARY torch_cuda HINTS "${torch_libraries}" NO_DEFAULT_PATH)
find_library(TORCH_C10_CUDA_LIBRARY c10_cuda HINTS "${torch_libraries}" NO_DEFAULT_PATH)
if(TORCH_CUDA_LIBRARY)
  include(CheckLanguage)
  check_language(CUDA)
  # A wheel's own NCCL comes first, since the header decides the layout of ProcessGroupNCCL.
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS "${torch_libraries}/../../nvidia/nccl/include" NO_DEFAULT_PATH)
  find_path(NCCL_INCLUDE_DIR nccl.h)
endif()
if(NOT TORCH_CUDA_LIBRARY OR NOT CMAKE_CUDA_COMPILER OR NOT NCCL_INCLUDE_DIR)
  if(NOT MESHTRAIN_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "A CUDA build needs a LibTorch with CUDA (${TORCH_CUDA_LIBRARY}), nvcc on the "
      "PATH (${CMAKE_CUDA_COMPILER}) and nccl.h (${NCCL_INCLUDE_DIR}). `make CUDA=0` builds for the CPU")
  endif()
  message(STATUS "Building without CUDA: that needs a LibTorch with CUDA, nvcc and nccl.h")
  return()
endif()

# Newer GPUs compile the code for sm_90 when they load it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # LibTorch's is linked below, so that there is one
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(MESHTRAIN_WITH_CUDA ON)

# A PyTorch wheel brings NVIDIA's libraries along. Those of the toolkit may be of another version,
# and must not be loaded beside them.
cmake_path(SET nvidia_wheels NORMALIZE "${torch_libraries}/../../nvidia")
file(GLOB nvidia_includes "${nvidia_wheels}/*/include")
foreach(name cudart cublasLt)
  file(GLOB library "${nvidia_wheels}/*/lib/lib${name}.so.${CUDAToolkit_VERSION_MAJOR}")
  if(library)
    list(GET library 0 library)
  else()
    set(library CUDA::${name})
  endif()
  list(APPEND nvidia_libraries "${library}")
endforeach()

add_library(meshtrain_cuda INTERFACE)
target_include_directories(meshtrain_cuda SYSTEM INTERFACE
  "${NCCL_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS} ${nvidia_includes})
target_link_libraries(meshtrain_cuda INTERFACE
  "${TORCH_CUDA_LIBRARY}" "${TORCH_C10_CUDA_LIBRARY}" ${nvidia_libraries})
