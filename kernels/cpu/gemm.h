#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace meshtrain::kernels::cpu {

struct MatrixLayout {
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  bool bfloat16;  ///< or float32

  auto operator<=>(const MatrixLayout&) const = default;
};

struct GemmShape {
  MatrixLayout out;
  MatrixLayout a;
  MatrixLayout b;
  bool accumulate;
  int threads;

  auto operator<=>(const GemmShape&) const = default;
};

/// The matrix product of a BLAS-like library. False, with nothing written, if the build has no
/// such library or it has no routine for this shape on this CPU.
bool library_gemm(const GemmShape& shape, void* out, void* a, void* b,
                  const std::function<void*(size_t)>& allocate_scratch);

}  // namespace meshtrain::kernels::cpu
