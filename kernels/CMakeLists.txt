set(simd_sources
  cpu/adamw.cpp cpu/attention_backward.cpp cpu/attention_forward.cpp cpu/cross_entropy.cpp
  cpu/gemm_packed.cpp cpu/random.cpp cpu/rms_norm.cpp cpu/rope.cpp cpu/swiglu.cpp)
set_source_files_properties(${simd_sources} PROPERTIES COMPILE_OPTIONS -O3)

# Kept apart from LibTorch, whose wheel carries the headers of another version of oneDNN.
if(ONEDNN_INCLUDE_DIR)
  meshtrain_library(gemm SOURCES cpu/gemm_onednn.cpp LINKS "${ONEDNN_LIBRARY}")
  target_include_directories(meshtrain_gemm SYSTEM PRIVATE "${ONEDNN_INCLUDE_DIR}")
else()
  meshtrain_library(gemm SOURCES cpu/gemm_absent.cpp)
endif()

meshtrain_library(kernels TORCH
  SOURCES dispatch.cpp cpu/attention_problem.cpp cpu/matmul.cpp ${simd_sources}
    reference/adamw.cpp reference/attention.cpp reference/cross_entropy.cpp reference/matmul.cpp
    reference/random.cpp reference/rms_norm.cpp reference/rope.cpp reference/swiglu.cpp
  USES device
  LINKS meshtrain_gemm PkgConfig::highway)
