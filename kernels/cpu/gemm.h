#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "kernels/matrix_layout.h"

namespace meshtrain::kernels::cpu {

struct GemmShape {
  MatrixLayout out;
  MatrixLayout a;
  MatrixLayout b;
  bool accumulate;
  int threads;

  auto operator<=>(const GemmShape&) const = default;
};

/// Gives that many bytes, which last until the product returns. It is called at most once.
using AllocateScratch = std::function<void*(size_t)>;

// Each of these returns false, with nothing written, if it has no routine for this shape on this
// CPU. Nothing is timed, so every run on a machine makes the same choice and gets the same bits.

/// Our own, for float32 on AVX2, where it is faster than the libraries.
bool packed_gemm(const GemmShape& shape, void* out, void* a, void* b,
                 const AllocateScratch& allocate_scratch);
/// That of a BLAS-like library, if the build has one.
bool library_gemm(const GemmShape& shape, void* out, void* a, void* b,
                  const AllocateScratch& allocate_scratch);
/// As in "oneDNN 3.13.0". Empty if the build has none.
std::string gemm_library();

}  // namespace meshtrain::kernels::cpu
