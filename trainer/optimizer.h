#pragma once

#include <vector>

#include "kernels/adamw.h"
#include "optim/sharded_optimizer.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// AdamW for a training loop of your own. For any other optimizer, use `optim::ShardedOptimizer`.
class Optimizer {
 public:
  struct Moments {
    parallel::DTensor exp_avg;
    parallel::DTensor exp_avg_sq;
  };

  Optimizer(parallel::ShardedModel& model, Config::Optimizer settings);

  void step(int64_t number, double lr, double gradient_scale);
  /// The state of the trained parameter with that index in `ShardedModel::parameters`.
  [[nodiscard]] Moments moments(size_t index) const;

 private:
  parallel::ShardedModel* model_;
  optim::ShardedOptimizer adamw_;
};

}  // namespace meshtrain::trainer
