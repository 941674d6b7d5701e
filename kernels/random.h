#pragma once

#include <cstdint>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// A 2-D window on a counter-based sequence of truncated normal values. Each depends only on `key`
/// and its index, so a rank can generate its shard alone.
struct NormalWindow {
  uint64_t key;
  int64_t first_index;
  int64_t row_stride;  ///< the difference in index between one row and the next
  double std;
  double cutoff;  ///< in standard deviations; may be infinite
};

/// Fills the contiguous float32 matrix `out`.
MESHTRAIN_KERNEL(void, fill_normal, const at::Tensor& out, const NormalWindow& window);

}  // namespace meshtrain::kernels
