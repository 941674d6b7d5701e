#include "kernels/matmul.h"

#include <optional>

#include "device/threads.h"
#include "kernels/cpu/gemm.h"

namespace meshtrain::kernels::cpu {
namespace {

/// Nothing for a matrix that a BLAS routine cannot address.
std::optional<MatrixLayout> layout_of(const at::Tensor& matrix) {
  const bool bfloat16 = matrix.scalar_type() == at::kBFloat16;
  if (matrix.numel() == 0 || (!bfloat16 && matrix.scalar_type() != at::kFloat)) return std::nullopt;
  MatrixLayout layout{.rows = matrix.size(0),
                      .columns = matrix.size(1),
                      .row_stride = matrix.stride(0),
                      .column_stride = matrix.stride(1),
                      .bfloat16 = bfloat16};
  // LibTorch leaves any stride on a dimension of one.
  if (layout.columns == 1) layout.column_stride = 1;
  if (layout.rows == 1) layout.row_stride = layout.column_stride == 1 ? layout.columns : 1;
  const bool by_rows = layout.column_stride == 1 && layout.row_stride >= layout.columns;
  const bool by_columns = layout.row_stride == 1 && layout.column_stride >= layout.rows;
  return by_rows || by_columns ? std::optional(layout) : std::nullopt;
}

}  // namespace

void matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, Write write) {
  TORCH_CHECK(a.size(1) == b.size(0) && out.size(0) == a.size(0) && out.size(1) == b.size(1),
              "cannot multiply ", a.sizes(), " by ", b.sizes(), " into ", out.sizes());
  const auto out_layout = layout_of(out);
  const auto a_layout = layout_of(a);
  const auto b_layout = layout_of(b);
  if (out_layout && a_layout && b_layout) {
    const GemmShape shape{.out = *out_layout,
                          .a = *a_layout,
                          .b = *b_layout,
                          .accumulate = write == Write::kAccumulate,
                          .threads = device::thread_count()};
    at::Tensor scratch;
    const auto allocate_scratch = [&](size_t bytes) {
      scratch = out.new_empty({static_cast<int64_t>(bytes)}, at::kByte);
      return scratch.data_ptr();
    };
    for (const auto gemm : {packed_gemm, library_gemm}) {
      if (gemm(shape, out.data_ptr(), a.data_ptr(), b.data_ptr(), allocate_scratch)) return;
    }
  }
  reference::matmul(out, a, b, write);
}

}  // namespace meshtrain::kernels::cpu
