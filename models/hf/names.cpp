#include "models/hf/names.h"

#include <ATen/ops/arange.h>

namespace meshtrain::models {

at::Tensor hf_rotary_rows(int64_t rows, int64_t head_dim) {
  return at::arange(rows, at::kLong).view({-1, 2, head_dim / 2}).transpose(1, 2).flatten();
}

}  // namespace meshtrain::models
