#pragma once

#include <vector>

#include "kernels/adamw.h"
#include "parallel/fsdp/sharded_model.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// AdamW on a rank's shards. The moments lie on the mesh as the weights do.
class Optimizer {
 public:
  struct Moments {
    parallel::DTensor exp_avg;
    parallel::DTensor exp_avg_sq;
  };

  Optimizer(parallel::ShardedModel& model, Config::Optimizer settings);

  void step(int64_t number, double lr, double gradient_scale);
  /// Of the parameter with that index in the model.
  [[nodiscard]] Moments moments(size_t index) const;

 private:
  parallel::ShardedModel* model_;
  Config::Optimizer settings_;
  std::vector<kernels::AdamWTensors> tensors_;
};

}  // namespace meshtrain::trainer
