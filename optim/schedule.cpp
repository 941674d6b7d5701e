#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace meshtrain::optim {

double Schedule::lr_at(int64_t step) const {
  const auto now = static_cast<double>(step);
  const auto total = static_cast<double>(total_steps);
  const double warmup = std::min(static_cast<double>(warmup_steps), total);
  if (now <= warmup) return peak_lr * (now / warmup);

  const double decay_steps = std::min(total - warmup, std::nearbyint(total * decay_ratio));
  const double into_decay = now - 1 - (total - decay_steps);
  if (into_decay <= 0) return peak_lr;
  const double progress = into_decay >= decay_steps ? 1 : into_decay / decay_steps;
  double left = 1 - progress;
  if (decay == Decay::kSqrt) left = 1 - std::sqrt(progress);
  if (decay == Decay::kCosine) left = (1 + std::cos(std::numbers::pi * progress)) / 2;
  return peak_lr * (min_lr_factor + ((1 - min_lr_factor) * left));
}

}  // namespace meshtrain::optim
