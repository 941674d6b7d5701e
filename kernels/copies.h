#pragma once

#include <vector>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// One copy between matrices of the same shape and dtype, with contiguous rows.
struct MatrixCopy {
  at::Tensor to;
  at::Tensor from;  ///< undefined for zeros
};

/// Performs a batch of copies. The destinations must not overlap.
MESHTRAIN_KERNEL(void, copy_matrices, const std::vector<MatrixCopy>& copies);

}  // namespace meshtrain::kernels
