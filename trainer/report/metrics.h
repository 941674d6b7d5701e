#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "diagnostics/log.h"
#include "io/file.h"
#include "optim/schedule.h"
#include "trainer/report/sink.h"
#include "trainer/step/totals.h"

namespace meshtrain::trainer {

struct Config;

constexpr const char* kMetricsFile = "metrics.jsonl";

/// Turns a step's totals into the log line and into a row for each sink. Only rank 0 has one.
class Metrics {
 public:
  struct Options {
    io::Path file;
    io::Path tensorboard_folder;  ///< empty for none
    int64_t log_freq;
    int64_t steps;
    int64_t tokens_per_step;  ///< unless a step's totals and the progress say otherwise
    int world_size;
    optim::Schedule schedule;  ///< unless the progress has one
  };
  /// What MFU and the share of memory are measured against.
  struct Scale {
    int64_t flops_per_token;
    double peak_flops;
    int64_t memory_bytes;
  };

  /// Keeps the lines of metrics.jsonl up to `last_step`, which is done already.
  Metrics(Options options, Scale scale, int64_t last_step, Log log);
  Metrics(const Config& config, Scale scale, int64_t last_step, Log log);

  void add_sink(std::unique_ptr<MetricsSink> sink) { sinks_.push_back(std::move(sink)); }
  /// Call it for every step that has run. It writes those that are due, were skipped or validated,
  /// or have `remarks`, which are further fields. Returns whether it wrote this one.
  bool record(const Progress& progress, const StepTotals& totals, double seconds, bool skipped,
              const std::vector<SetLoss>& validation, const MetricsRow& remarks = {},
              const std::vector<TaskScore>& tasks = {});
  /// For a step that has not run: step 0, or one that was left out.
  void record_validation(const Progress& progress, const Validation& validation);
  /// Call it last, for the sinks that send in the background.
  void close(MetricsSink::Ending ending) const;

 private:
  struct Speed {
    double wps;
    double tflops;
    double mfu;
  };

  [[nodiscard]] Speed speed_of(double seconds_per_token) const;
  [[nodiscard]] double lr_at(const Progress& progress) const;
  [[nodiscard]] double seconds_left(const Progress& progress) const;
  void print(const Progress& progress, const StepTotals& totals, const Speed& speed) const;
  void print(int64_t step, const Validation& validation) const;

  Options options_;
  Scale scale_;
  Log log_;
  std::vector<std::unique_ptr<MetricsSink>> sinks_;
  int64_t steps_timed_ = 0;
  double typical_seconds_per_token_ = 0;
};

}  // namespace meshtrain::trainer
