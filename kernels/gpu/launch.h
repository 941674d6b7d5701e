#pragma once

#include <cstdint>
#include <variant>

#include "kernels/gpu/expert_kernels.h"
#include "kernels/gpu/list_kernels.h"
#include "kernels/gpu/row_kernels.h"

// The two calls that need CUDA to be compiled. This header is free of LibTorch, which nvcc is slow
// on.
namespace meshtrain::kernels::gpu {

using Kernel = std::variant<RmsNormForward, RmsNormBackward, RmsNormWeightGradient, Rope,
                            SwigluForward, SwigluBackward, CrossEntropyStatistics,
                            CrossEntropyGradient, FillNormal, AdamW, SumOfSquares, CopyMatrices,
                            WeightedSwigluForward, WeightedSwigluBackward, SumRows>;

/// `stream` is a cudaStream_t of the current GPU.
void launch_on_gpu(const Kernel& kernel, int64_t blocks, void* stream);

/// Describes the column-major BLAS GEMM `c = op(a) op(b) + beta c`.
struct BlasProduct {
  /// The layout of one matrix.
  struct Operand {
    auto operator<=>(const Operand&) const = default;

    int64_t rows;  ///< as stored
    int64_t columns;
    int64_t leading;
    bool transposed;
    bool is_bfloat16;
    uint32_t alignment;  ///< of its address, in bytes
  };
  auto operator<=>(const BlasProduct&) const = default;

  Operand a;
  Operand b;
  Operand c;
};

constexpr int64_t kBlasWorkspaceBytes = int64_t{32} << 20;

/// Runs the GEMM in cuBLASLt, accumulating in float32. Returns false if it has no kernel for it.
bool multiply_on_gpu(const BlasProduct& product, const void* a, const void* b, void* c, float beta,
                     void* workspace, void* stream);

}  // namespace meshtrain::kernels::gpu
