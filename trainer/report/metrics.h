#pragma once

#include <cstdint>
#include <optional>

#include "diagnostics/log.h"
#include "trainer/state/restore.h"
#include "trainer/report/tensorboard.h"
#include "trainer/step/validation.h"

namespace meshtrain::trainer {

constexpr const char* kMetricsFile = "metrics.jsonl";

/// The log line, metrics.jsonl and TensorBoard's events. Only rank 0 has one.
class Metrics {
 public:
  struct Scale {
    int64_t flops_per_token;
    double peak_flops;
    int64_t memory_bytes;
  };

  /// Keeps the lines of metrics.jsonl up to `last_step`, which is done already.
  Metrics(const Config& config, Scale scale, int64_t last_step, Log log);

  /// Call it for every step. It writes those that are due, were skipped or validated.
  void record(const Progress& progress, const StepTotals& totals, double seconds, bool skipped,
              const std::vector<SetLoss>& validation);

 private:
  const Config* config_;
  Scale scale_;
  Log log_;
  io::File file_;
  int64_t file_size_;
  std::optional<TensorBoardWriter> tensorboard_;
  int64_t steps_timed_ = 0;
  double typical_seconds_ = 0;
};

}  // namespace meshtrain::trainer
