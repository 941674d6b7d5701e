#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace meshtrain::nn {

/// Llama 3.1's RoPE scaling, which divides the low frequencies by `factor`. 1 turns it off.
struct RopeScaling {
  static constexpr double kLowFrequencyFactor = 1;
  static constexpr double kHighFrequencyFactor = 4;
  static constexpr int64_t kOriginalContext = 8192;

  double factor = 1;
};

/// The cosine and sine table of RoPE (Su et al. 2021). The blocks of a model share one.
class Rope {
 public:
  Rope(int64_t head_dim, double theta, RopeScaling scaling);

  /// Returns the table for `kernels::rope`. It is cached while `positions` is the same tensor.
  at::Tensor angles(const at::Tensor& positions, c10::Device device);

 private:
  std::vector<float> frequencies_;
  at::Tensor positions_;
  at::Tensor angles_;
};

}  // namespace meshtrain::nn
