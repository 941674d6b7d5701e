#include "trainer/report/metrics.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>

#include "trainer/report/detail/file_sinks.h"

namespace meshtrain::trainer {
namespace {

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void add_fields(MetricsRow& row, const Validation& validation) {
  if (!validation.sets.empty()) row.emplace_back("val_loss", mean_loss(validation.sets));
  for (const SetLoss& set : validation.sets) {
    if (!set.name.empty()) row.emplace_back("val_loss/" + set.name, set.loss);
  }
  for (const TaskScore& task : validation.tasks) {
    row.emplace_back("accuracy/" + task.name, task.accuracy);
    row.emplace_back("accuracy_normalized/" + task.name, task.accuracy_normalized);
  }
}

}  // namespace

Metrics::Metrics(Options options, Scale scale, int64_t last_step, Log log)
    : options_(std::move(options)), scale_(scale), log_(std::move(log)) {
  add_sink(json_lines_sink(options_.file, last_step));
  if (options_.tensorboard_folder.empty()) return;
  add_sink(tensorboard_sink(options_.tensorboard_folder, last_step));
}

Metrics::Speed Metrics::speed_of(double seconds_per_token) const {
  const double wps = 1 / seconds_per_token / options_.world_size;
  const double flops = wps * static_cast<double>(scale_.flops_per_token);
  return {.wps = wps, .tflops = flops / 1e12, .mfu = 100 * flops / scale_.peak_flops};
}

double Metrics::lr_at(const Progress& progress) const {
  return progress.schedule.value_or(options_.schedule).lr_at(progress.step);
}

double Metrics::seconds_left(const Progress& progress) const {
  const double tokens = progress.order.knows(progress.step) && progress.step < options_.steps
                            ? progress.order.tokens_of(progress.step + 1, options_.steps)
                            : static_cast<double>(options_.steps - progress.step) *
                                  static_cast<double>(options_.tokens_per_step);
  return tokens * typical_seconds_per_token_;
}

bool Metrics::record(const Progress& progress, const StepTotals& totals, double seconds,
                     bool skipped, const std::vector<SetLoss>& validation,
                     const MetricsRow& remarks, const std::vector<TaskScore>& tasks) {
  const Validation validated{.sets = validation, .tasks = tasks};
  const double seconds_per_token =
      seconds / static_cast<double>(totals.tokens > 0 ? totals.tokens : options_.tokens_per_step);
  // A moving mean, from which the slow first step drops out at once.
  const auto window = static_cast<double>(std::clamp<int64_t>(steps_timed_++, 1, 50));
  typical_seconds_per_token_ += (seconds_per_token - typical_seconds_per_token_) / window;
  const int64_t step = progress.step;
  const bool due = step == 1 || step == options_.steps || step % options_.log_freq == 0;
  if (!due && !skipped && validated.empty() && remarks.empty()) return false;

  const Speed speed = speed_of(seconds_per_token);
  const Reading peak =
      progress.unlogged_peak.value_or(Reading{.loss = totals.loss, .grad_norm = totals.grad_norm});
  MetricsRow row{{"loss", totals.loss},
                 {"grad_norm", totals.grad_norm},
                 {"lr", lr_at(progress)},
                 {"tokens_seen", progress.tokens_seen},
                 {"step_seconds", seconds},
                 {"wps", speed.wps},
                 {"tflops", speed.tflops},
                 {"mfu", speed.mfu},
                 {"memory_gib", totals.memory_bytes / 0x1p30},
                 {"data_wait_seconds", totals.data_seconds},
                 {"comm_wait_seconds", totals.communication_seconds},
                 {"max_loss", peak.loss},
                 {"max_grad_norm", peak.grad_norm},
                 {kTimestampField, seconds_since_1970()}};
  for (const auto& [name, loss] : totals.source_losses) row.emplace_back("loss/" + name, loss);
  for (const auto& [field, value] : totals.loss_terms) row.emplace_back(field, value);
  if (totals.expert_load) row.emplace_back("expert_load", totals.expert_load->worst);
  for (size_t axis = 0; axis < kAxes.size(); ++axis) {
    const int64_t bytes = totals.bytes_sent.at(axis);
    if (bytes > 0) row.emplace_back(concat("bytes_sent/", kAxes.at(axis).name), bytes);
  }
  if (skipped) row.emplace_back("skipped", int64_t{1});
  add_fields(row, validated);
  row.insert(row.end(), remarks.begin(), remarks.end());
  for (const auto& sink : sinks_) sink->write(step, row);
  print(progress, totals, speed);
  print(step, validated);
  return true;
}

void Metrics::record_validation(const Progress& progress, const Validation& validation) {
  if (validation.empty()) return;
  MetricsRow row{{"tokens_seen", progress.tokens_seen}, {kTimestampField, seconds_since_1970()}};
  add_fields(row, validation);
  for (const auto& sink : sinks_) sink->write(progress.step, row);
  print(progress.step, validation);
}

void Metrics::close(MetricsSink::Ending ending) const {
  for (const auto& sink : sinks_) sink->close(ending);
}

void Metrics::print(const Progress& progress, const StepTotals& totals, const Speed& speed) const {
  const int64_t step = progress.step;
  std::string terms;
  for (const auto& [field, value] : totals.loss_terms) {
    terms += concat("  ", field, ": ", fixed(value, 4));
  }
  if (totals.expert_load) terms += "  expert_load: " + fixed(totals.expert_load->worst, 2);
  const double memory_share = totals.memory_bytes / static_cast<double>(scale_.memory_bytes);
  log_.info("step: ", step, "  ", log_.highlighted("loss: " + fixed(totals.loss, 4)), terms,
            "  grad_norm: ", fixed(totals.grad_norm, 4),
            "  memory: ", fixed(totals.memory_bytes / 0x1p30, 2), "GiB(",
            fixed(100 * memory_share, 2), "%)  wps: ", with_commas(std::llround(speed.wps)),
            "  tflops: ", fixed(speed.tflops, 2), "  mfu: ", fixed(speed.mfu, 2),
            "%  progress: ", 100 * step / options_.steps,
            "%  left: ", duration(seconds_left(progress)),
            "  lr: ", concat(std::setprecision(4), lr_at(progress)));
}

void Metrics::print(int64_t step, const Validation& validation) const {
  if (validation.empty()) return;
  std::string results;
  if (!validation.sets.empty())
    results = "  " + log_.highlighted("val_loss: " + fixed(mean_loss(validation.sets), 4));
  for (const SetLoss& set : validation.sets) {
    if (!set.name.empty()) results += concat("  ", set.name, ": ", fixed(set.loss, 4));
  }
  for (const TaskScore& task : validation.tasks)
    results += concat("  accuracy/", task.name, ": ", fixed(task.accuracy, 4));
  log_.info("validated step ", step, results);
}

}  // namespace meshtrain::trainer
