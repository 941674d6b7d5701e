#pragma once

#include <cstdint>

namespace meshtrain::optim {

/// The learning rate over a run: a linear warm-up, a constant stretch, and a decay. It is
/// torchtitan's warmup-stable-decay schedule.
struct Schedule {
  enum class Decay : uint8_t { kLinear, kSqrt, kCosine };

  /// Steps count from 1.
  [[nodiscard]] double lr_at(int64_t step) const;

  double peak_lr = 0;
  int64_t total_steps = 0;
  int64_t warmup_steps = 0;
  double decay_ratio = 1;  ///< the share of the steps that decay, at most all after the warm-up
  Decay decay = Decay::kLinear;
  double min_lr_factor = 0;  ///< what the decay tends to, as a share of the peak
};

}  // namespace meshtrain::optim
