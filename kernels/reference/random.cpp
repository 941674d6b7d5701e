#include "kernels/random.h"

#include <cmath>
#include <numbers>

#include "kernels/random_math.h"

namespace meshtrain::kernels::reference {

void fill_normal(const at::Tensor& out, const NormalWindow& window) {
  const at::Tensor uniform = out.new_empty(out.sizes(), at::TensorOptions(at::kCPU));
  auto values = uniform.accessor<float, 2>();
  for (int64_t row = 0; row < out.size(0); ++row) {
    for (int64_t column = 0; column < out.size(1); ++column) {
      const int64_t index = window.first_index + (row * window.row_stride) + column;
      values[row][column] = symmetric_uniform(window.key, index);
    }
  }
  const at::Tensor within_cutoff = uniform.mul(std::erf(window.cutoff / std::numbers::sqrt2));
  out.copy_(within_cutoff.to(at::kDouble).erfinv().mul(std::numbers::sqrt2 * window.std));
}

}  // namespace meshtrain::kernels::reference
