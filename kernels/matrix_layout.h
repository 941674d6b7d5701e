#pragma once

#include <compare>
#include <cstdint>

namespace meshtrain::kernels {

/// The shape, strides and dtype of a GEMM operand.
struct MatrixLayout {
  [[nodiscard]] MatrixLayout transposed() const {
    return {columns, rows, column_stride, row_stride, bfloat16};
  }

  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  bool bfloat16;  ///< or float32

  auto operator<=>(const MatrixLayout&) const = default;
};

}  // namespace meshtrain::kernels
