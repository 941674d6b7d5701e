#pragma once

#include <c10/core/TensorOptions.h>

namespace meshtrain::kernels {

/// Returns the FLOP/s of square GEMMs, sustained for at least `seconds`.
double measure_gemm_flops(const at::TensorOptions& compute, int64_t side, double seconds);

}  // namespace meshtrain::kernels
