#include "kernels/detail/gemm_rate.h"

#include <ATen/ops/ones.h>

#include <cmath>

#include "diagnostics/stopwatch.h"
#include "kernels/matmul.h"

namespace meshtrain::kernels {

double measure_gemm_flops(const at::TensorOptions& compute, int64_t side, double seconds) {
  const at::Tensor factor = at::ones({side, side}, compute);
  const at::Tensor result = factor.clone();
  const auto multiply = [&](int times) {
    for (int i = 0; i < times; ++i) matmul(result, factor, factor.t(), Write::kOverwrite);
    result[0][0].item();  // waits for a GPU
    return times;
  };
  multiply(1);  // The library chooses and loads its kernel.
  const Stopwatch stopwatch;
  int count = multiply(1);
  while (stopwatch.seconds() < seconds) count += multiply((count + 3) / 4);
  return 2 * std::pow(side, 3) * count / stopwatch.seconds();
}

}  // namespace meshtrain::kernels
