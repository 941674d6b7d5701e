#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "kernels/matrix_layout.h"

namespace meshtrain::kernels::cpu {

/// Describes a GEMM apart from its data. It is the key under which generated kernels are cached.
struct GemmShape {
  MatrixLayout out;
  MatrixLayout a;
  MatrixLayout b;
  bool accumulate;
  int threads;

  auto operator<=>(const GemmShape&) const = default;
};

/// Allocates scratch bytes that stay valid until the GEMM returns. It is called at most once.
using AllocateScratch = std::function<void*(size_t)>;

// Each GEMM returns false, with nothing written, if it has no kernel for this shape on this CPU.
// There is no autotuning, so runs on one machine are bitwise reproducible.

/// With fewer rows of output, packing costs `packed_gemm` more than it gains, and it declines.
constexpr int64_t kFewestPackedRows = 24;

/// Whether `packed_gemm` takes that dtype on this CPU.
bool has_packed_gemm(bool bfloat16);

/// Runs our own GEMM, for float32 on AVX2, where it is faster than the libraries.
bool packed_gemm(const GemmShape& shape, void* out, void* a, void* b,
                 const AllocateScratch& allocate_scratch);
/// Runs oneDNN's GEMM, if the build has it.
bool library_gemm(const GemmShape& shape, void* out, void* a, void* b,
                  const AllocateScratch& allocate_scratch);
/// As in "oneDNN 3.13.0". Empty if the build has none.
std::string gemm_library();

}  // namespace meshtrain::kernels::cpu
