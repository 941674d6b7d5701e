#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// Undoes a permutation of tokens: row `t` of the result is `base[t]` plus each
/// `rows[slots[t][j]]`, added in float32 in that order. So it needs no atomics, and repeats bit for
/// bit. `slots` is contiguous int64, and a negative one is left out. `base` may be undefined.
MESHTRAIN_KERNEL(at::Tensor, sum_rows, const at::Tensor& rows, const at::Tensor& slots,
                 const at::Tensor& base);

}  // namespace meshtrain::kernels
