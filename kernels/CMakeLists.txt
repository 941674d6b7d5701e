# Highway compiles these again for each instruction set, and its own headers with them. They form
# four units, within which the kernels also share their micro-kernels' instances.
set(attention cpu/attention_backward.cpp cpu/attention_forward.cpp)
set(products cpu/fixed_point.cpp cpu/gemm_packed.cpp)
set(delta_net cpu/causal_conv.cpp cpu/delta_rule.cpp cpu/gated_norm.cpp)
add_library(meshtrain_simd OBJECT ${attention} ${products} ${delta_net}
  cpu/adamw.cpp cpu/cross_entropy.cpp
  cpu/random.cpp cpu/rms_norm.cpp cpu/rope.cpp cpu/sum_rows.cpp cpu/gated_activation.cpp)
meshtrain_configure(meshtrain_simd)
meshtrain_unity_build(meshtrain_simd)
set_source_files_properties(${attention} PROPERTIES UNITY_GROUP meshtrain_simd_attention)
set_source_files_properties(${products} PROPERTIES UNITY_GROUP meshtrain_simd_products)
set_source_files_properties(${delta_net} PROPERTIES UNITY_GROUP meshtrain_simd_delta_net)
target_link_libraries(meshtrain_simd PRIVATE meshtrain_torch PkgConfig::highway)
target_precompile_headers(meshtrain_simd REUSE_FROM meshtrain_precompiled)
# A unit includes itself by the path that the compiler was given, which ccache makes relative.
target_compile_options(meshtrain_simd PRIVATE -iquote.)
# Clang would refuse a precompiled header of another level. GCC does without it in a debug build.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT MESHTRAIN_SANITIZE)
  target_compile_options(meshtrain_simd PRIVATE -O3 -Wno-error=invalid-pch)
endif()

# Kept apart from LibTorch, whose wheel carries the headers of another version of oneDNN.
if(ONEDNN_INCLUDE_DIR)
  meshtrain_library(gemm SOURCES cpu/gemm_onednn.cpp LINKS "${ONEDNN_LIBRARY}")
  target_include_directories(meshtrain_gemm SYSTEM PRIVATE "${ONEDNN_INCLUDE_DIR}")
else()
  meshtrain_library(gemm SOURCES cpu/gemm_absent.cpp)
endif()

# Kept apart from LibTorch and from the flags of the host's compiler, which nvcc does not take.
if(MESHTRAIN_WITH_CUDA)
  add_library(meshtrain_launch STATIC gpu/launch.cu)
  target_compile_features(meshtrain_launch PRIVATE cuda_std_20)
  target_include_directories(meshtrain_launch PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(meshtrain_launch PRIVATE "$<LINK_ONLY:meshtrain_cuda>")
  # Without fused multiply-adds, initial values have the bits that they have on a CPU.
  target_compile_options(meshtrain_launch PRIVATE --expt-relaxed-constexpr --fmad=false)
endif()

meshtrain_library(kernels TORCH UNIT_SIZE 40
  SOURCES check_cases.cpp dispatch.cpp fixed_point.cpp operands.cpp row_groups.cpp self_check.cpp
    shapes.cpp detail/fallbacks.cpp detail/gemm_rate.cpp
    cpu/attention_problem.cpp cpu/gemm_plan.cpp cpu/grouped_matmul.cpp cpu/matmul.cpp
    gpu/attention.cpp gpu/flash.cpp gpu/fused.cpp gpu/grouped_matmul.cpp gpu/matmul.cpp
    reference/adamw.cpp reference/attention.cpp reference/copies.cpp reference/cross_entropy.cpp
    reference/matmul.cpp reference/random.cpp reference/rms_norm.cpp reference/rope.cpp
    reference/fixed_point.cpp reference/grouped_matmul.cpp reference/sum_rows.cpp
    reference/gated_activation.cpp
    delta_net.cpp gpu/delta_rule.cpp
    reference/causal_conv.cpp reference/delta_rule.cpp reference/gated_norm.cpp
  USES device
  LINKS meshtrain_gemm PkgConfig::highway $<TARGET_NAME_IF_EXISTS:meshtrain_launch>)
meshtrain_cuda_sources(kernels
  WITH gpu/multiply_cuda.cpp gpu/selector_cuda.cpp WITHOUT gpu/launch_absent.cpp gpu/selector_absent.cpp)
target_sources(meshtrain_kernels PRIVATE $<TARGET_OBJECTS:meshtrain_simd>)
