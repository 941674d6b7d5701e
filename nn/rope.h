#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace meshtrain::nn {

/// How RoPE is stretched over a context `factor` times as long as the one it was trained on.
struct RopeScaling {
  enum class Type : uint8_t {
    kLlama3,  ///< divides the low frequencies, with a ramp by wavelength (Grattafiori et al. 2024)
    kLinear,  ///< divides all frequencies (position interpolation, Chen et al. 2023)
    kYarn,    ///< has a ramp by index, and sharpens attention (Peng et al. 2023)
  };
  static constexpr double kLowFrequencyFactor = 1;
  static constexpr double kHighFrequencyFactor = 4;
  static constexpr int64_t kOriginalContext = 8192;

  double factor = 1;
  Type type = Type::kLlama3;
  int64_t original_context = kOriginalContext;
  // A pair that turns fewer times than `slow_turns` in the original context is stretched fully, and
  // one that turns more than `fast_turns` times not at all.
  double slow_turns = kLowFrequencyFactor;
  double fast_turns = kHighFrequencyFactor;
  bool rounds_ramp = true;      ///< YaRN's ramp starts and ends at whole indices
  double attention_factor = 1;  ///< multiplies the queries and the keys
};

/// The cosine and sine table of RoPE (Su et al. 2021). The blocks of a model share one.
class Rope {
 public:
  Rope(int64_t head_dim, double theta, RopeScaling scaling);

  /// Returns the table of a head that has `unrotated` values before these, as in latent attention.
  /// It multiplies all values by `gain`.
  [[nodiscard]] Rope behind(int64_t unrotated, double gain) const;

  /// Returns the table for `kernels::rope`. It is cached while `positions` is the same tensor.
  at::Tensor angles(const at::Tensor& positions, c10::Device device);

 private:
  std::vector<float> frequencies_;
  std::vector<double> gains_;  ///< of each pair
  at::Tensor positions_;
  at::Tensor angles_;
};

}  // namespace meshtrain::nn
