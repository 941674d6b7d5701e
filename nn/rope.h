#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace meshtrain::nn {

/// Llama 3.1's stretching of the slow rotations. A factor of 1 turns it off.
struct RopeScaling {
  static constexpr double kLowFrequencyFactor = 1;
  static constexpr double kHighFrequencyFactor = 4;
  static constexpr int64_t kOriginalContext = 8192;

  double factor = 1;
};

/// The angles of rotary position embedding. The blocks of a model share one.
class Rope {
 public:
  Rope(int64_t head_dim, double theta, RopeScaling scaling);

  /// In the form that `kernels::rope` takes. It is kept while `positions` is the same tensor.
  at::Tensor angles(const at::Tensor& positions, c10::Device device);

 private:
  std::vector<float> frequencies_;
  at::Tensor positions_;
  at::Tensor angles_;
};

}  // namespace meshtrain::nn
