#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace meshtrain::trainer {

double learning_rate(const Config& config, int64_t step) {
  const Config::LrScheduler& schedule = config.lr_scheduler;
  const auto now = static_cast<double>(step);
  const auto total = static_cast<double>(schedule.total_steps.value_or(config.training.steps));
  const double warmup = std::min(static_cast<double>(schedule.warmup_steps), total);
  if (now <= warmup) return config.optimizer.lr * (now / warmup);

  const double decay =
      std::min(total - warmup, std::nearbyint(total * schedule.decay_ratio.value_or(1)));
  const double into_decay = now - 1 - (total - decay);
  if (into_decay <= 0) return config.optimizer.lr;
  const double progress = into_decay >= decay ? 1 : into_decay / decay;
  double left = 1 - progress;
  if (schedule.decay_type == "sqrt") left = 1 - std::sqrt(progress);
  if (schedule.decay_type == "cosine") left = (1 + std::cos(std::numbers::pi * progress)) / 2;
  return config.optimizer.lr * (schedule.min_lr_factor + ((1 - schedule.min_lr_factor) * left));
}

}  // namespace meshtrain::trainer
