#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "diagnostics/log.h"
#include "io/file.h"
#include "report/keys.h"
#include "report/sink.h"

namespace meshtrain::report {

class Stats;
struct Costs;

constexpr const char* kMetricsFile = "metrics.jsonl";

/// Turns a step's Stats into a line of the log and a row for each sink. Only rank 0 has a Logger.
class Logger {
 public:
  /// What progress, MFU and the share of memory are measured against.
  struct Scale {
    int64_t steps = 0;
    int world_size = 1;
    int64_t flops_per_token = 0;
    double peak_flops = 0;
    int64_t memory_bytes = 0;
    std::vector<std::string> stage_names;  ///< the layers of each pipeline rank
  };

  /// What the loop knows of a step beside its Stats.
  struct Step {
    /// Whether the step gets a line, in a run that ends with `last_step`.
    [[nodiscard]] bool is_logged(const MetricsKeys& keys, int64_t last_step) const;

    int64_t number = 0;
    double lr = 0;
    int64_t tokens_seen = 0;
    double tokens_left = 0;
    // These two are the largest since the last row.
    double max_loss = 0;
    double max_grad_norm = 0;
    // A step that has any of the following is written even if it is not due.
    bool skipped = false;
    bool stops = false;  ///< The run ends with it, on request.
    Row validation;
    Row remarks;
  };

  /// Keeps the rows that `folder` has up to `last_step`, which is done already.
  Logger(const MetricsKeys& keys, const io::Path& folder, Scale scale, int64_t last_step, Log log);

  void add_sink(std::unique_ptr<Sink> sink) { sinks_.push_back(std::move(sink)); }
  /// `costs` are those of all steps since the last call.
  void write(const Step& step, const Stats& stats, const Costs& costs);
  /// Writes the validation of a step that has not run: step 0, or one that was left out.
  void write_validation(int64_t step, int64_t tokens_seen, const Row& validation);
  /// Lets the sinks that send in the background catch up. Call it last.
  void close(Sink::Ending ending) const;

 private:
  /// The speed of one rank.
  struct Speed {
    double wps;
    double tflops;
    double mfu;
  };

  void follow_pace(const Costs& costs);
  void print(const Step& step, const Stats& stats, const Speed& speed, double memory) const;
  void print_costs_if_due(const Step& step, const Costs& costs);
  void print_validation(int64_t step, const Row& validation) const;

  Scale scale_;
  Log log_;
  std::vector<std::unique_ptr<Sink>> sinks_;
  int64_t steps_timed_ = 0;  ///< It leaves out those of the start-up.
  int64_t steady_lines_ = 0;
  double typical_seconds_per_token_ = 0;
};

}  // namespace meshtrain::report
