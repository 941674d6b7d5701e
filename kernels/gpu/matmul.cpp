#include "kernels/matmul.h"

#include "device/gpu.h"
#include "kernels/gpu/launch.h"
#include "kernels/operands.h"

namespace meshtrain::kernels::gpu {
namespace {

using Operand = BlasProduct::Operand;

/// The transpose of `matrix`, which is what BLAS sees in one that is stored by rows.
std::optional<Operand> transpose_of(const at::Tensor& matrix) {
  const std::optional<MatrixLayout> layout = layout_of(matrix);
  if (!layout) return std::nullopt;
  const bool by_rows = layout->column_stride == 1 && layout->row_stride >= layout->columns;
  const auto address = reinterpret_cast<uintptr_t>(matrix.data_ptr()) | 256U;
  return Operand{.rows = by_rows ? layout->columns : layout->rows,
                 .columns = by_rows ? layout->rows : layout->columns,
                 .leading = by_rows ? layout->row_stride : layout->column_stride,
                 .transposed = !by_rows,
                 .is_bfloat16 = layout->bfloat16,
                 .alignment = 1U << std::countr_zero(address)};
}

/// What BLAS makes of an operand. The host multiplies these, which tests the description.
at::Tensor as_blas_reads(const Operand& operand, const at::Tensor& memory) {
  const at::Tensor stored =
      memory.as_strided({operand.rows, operand.columns}, {1, operand.leading});
  return operand.transposed ? stored.t() : stored;
}

}  // namespace

// By columns, out = a b is out' = b' a'.
void matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, Write write) {
  check_product(out, a, b);
  const auto left = transpose_of(b);
  const auto right = transpose_of(a);
  const auto result = transpose_of(out);
  if (!left || !right || !result || result->transposed) {
    reference::matmul(out, a, b, write);
  } else if (!out.is_cuda()) {
    reference::matmul(as_blas_reads(*result, out), as_blas_reads(*left, b),
                      as_blas_reads(*right, a), write);
  } else {
    const at::Tensor workspace = out.new_empty({kBlasWorkspaceBytes}, at::kByte);
    if (!multiply_on_gpu({.a = *left, .b = *right, .c = *result}, b.data_ptr(), a.data_ptr(),
                         out.data_ptr(), write == Write::kAccumulate ? 1 : 0, workspace.data_ptr(),
                         device::current_gpu_stream())) {
      reference::matmul(out, a, b, write);
    }
  }
}

}  // namespace meshtrain::kernels::gpu
