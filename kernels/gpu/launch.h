#pragma once

#include <cstdint>
#include <variant>

#include "kernels/gpu/delta_net_kernels.h"
#include "kernels/gpu/expert_kernels.h"
#include "kernels/gpu/list_kernels.h"
#include "kernels/gpu/row_kernels.h"

// The calls that need CUDA to be compiled. This header is free of LibTorch, which nvcc is slow
// on.
namespace meshtrain::kernels::gpu {

using Kernel =
    std::variant<RmsNormForward, RmsNormBackward, RmsNormWeightGradient, Rope, GatedForward,
                 GatedBackward, SoftCap, CrossEntropyStatistics, CrossEntropyGradient, FillNormal,
                 AdamW, SumOfSquares, CopyMatrices, SumRows, AddGroupTerms, CausalConv,
                 CausalConvInputGradient, CausalConvTapGradient, GatedNormForward,
                 GatedNormBackward, GatedNormWeightGradient>;

/// `stream` is a cudaStream_t of the current GPU.
void launch_on_gpu(const Kernel& kernel, int64_t blocks, void* stream);

/// What runs a kernel whose tensors are on the host. By default that is `HostBlock`'s loops, and
/// the tests also put fibers here.
using HostLauncher = void (*)(const Kernel& kernel, int64_t blocks);
HostLauncher& host_launcher();

/// Describes the column-major BLAS GEMM `c = op(a) op(b) + beta c`, or a strided batch of them.
struct BlasProduct {
  /// The layout of one matrix.
  struct Operand {
    auto operator<=>(const Operand&) const = default;

    int64_t rows;  ///< as stored
    int64_t columns;
    int64_t leading;
    bool transposed;
    bool is_bfloat16;
    uint32_t alignment;    ///< of each matrix's address, in bytes
    int64_t batch_stride;  ///< from one matrix to the next
  };
  auto operator<=>(const BlasProduct&) const = default;

  Operand a;
  Operand b;
  Operand c;
  int32_t batch;
};

constexpr int64_t kBlasWorkspaceBytes = int64_t{32} << 20;

/// Runs the GEMM in cuBLASLt, accumulating in float32. Returns false if it has no kernel for it.
bool multiply_on_gpu(const BlasProduct& product, const void* a, const void* b, void* c, float beta,
                     void* workspace, void* stream);

}  // namespace meshtrain::kernels::gpu
