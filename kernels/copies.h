#pragma once

#include <vector>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// Matrices of one shape and dtype, with contiguous rows.
struct MatrixCopy {
  at::Tensor to;
  at::Tensor from;  ///< undefined for zeros
};

/// The targets do not overlap.
MESHTRAIN_KERNEL(void, copy_matrices, const std::vector<MatrixCopy>& copies);

}  // namespace meshtrain::kernels
