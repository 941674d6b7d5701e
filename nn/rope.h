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
    kLongRope,  ///< divides each frequency by a factor of its own (Ding et al. 2024)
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
  // LongRoPE has a factor for each pair. It takes the long ones in a sample that is longer than the
  // original context.
  std::vector<double> short_factors;
  std::vector<double> long_factors;
};

/// The cosine and sine table of RoPE (Su et al. 2021). The blocks of a model share one.
class Rope {
 public:
  Rope(int64_t head_dim, double theta, const RopeScaling& scaling);

  /// Returns the table of a wider head, which has values that are not rotated `before` and `after`
  /// these. It multiplies all values by `gain`.
  [[nodiscard]] Rope padded(int64_t before, int64_t after, double gain) const;

  /// Returns the table for `kernels::rope`. It is cached while `positions` stays the same.
  /// `sample_length` is that of MicroBatch.
  at::Tensor angles(const at::Tensor& positions, c10::Device device, int64_t sample_length = 0);

 private:
  std::vector<float> frequencies_;
  std::vector<float> long_frequencies_;  ///< LongRoPE's, for samples beyond `original_context_`
  int64_t original_context_;
  std::vector<double> gains_;  ///< of each pair
  at::Tensor positions_;
  at::Tensor angles_;
  bool angles_are_long_ = false;
};

}  // namespace meshtrain::nn
