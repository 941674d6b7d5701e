#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "trainer/step/axes.h"
#include "trainer/step/progress.h"

namespace meshtrain::trainer {

/// The busiest expert's tokens over the mean, in the worst layer.
struct ExpertLoad {
  double worst;
  double limit;  ///< if an expert took every token
};

/// What a step has measured, over all ranks. Every rank has the same.
struct StepTotals {
  double loss = 0;  ///< the mean cross-entropy of the targets that are not masked
  double grad_norm = 0;
  // The largest of any rank.
  double memory_bytes = 0;
  double data_seconds = 0;
  double communication_seconds = 0;
  int stop_signal = 0;
  BytesByAxis bytes_sent{};          ///< by a stage's first rank; the largest over the stages
  std::vector<double> busy_seconds;  ///< each rank's forward and backward, without its waits
  int64_t targets = 0;               ///< those that are not masked
  std::map<std::string, double> loss_terms;     ///< per target and without their weights
  int64_t tokens = 0;                           ///< masked or not
  std::map<std::string, double> source_losses;  ///< as `loss`, by the source's name
  std::string origin_of_overflow;  ///< a sentence, for a step that is not finite, if it is known
  std::optional<ExpertLoad> expert_load;
  /// In the bitwise mode, a parameter for whose fixed-point range the step was run a second time.
  std::optional<std::string> rerun_for;
};

/// The loss on one validation set.
struct SetLoss {
  std::string name;  ///< empty for `validation.dataset_path`
  double loss;
  int64_t tokens;  ///< the targets that are not masked
};

/// The result on one multiple-choice task.
struct TaskScore {
  std::string name;
  double accuracy;
  double accuracy_normalized;
};

/// The results of one validation.
struct Validation {
  [[nodiscard]] bool empty() const { return sets.empty() && tasks.empty(); }

  std::vector<SetLoss> sets;
  std::vector<TaskScore> tasks;
};

/// The mean over the tokens of all sets.
double mean_loss(const std::vector<SetLoss>& sets);

}  // namespace meshtrain::trainer
