#include "report/logger.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "report/costs.h"
#include "report/file_sinks.h"
#include "report/stats.h"
#include "report/tensorboard.h"

namespace meshtrain::report {
namespace {

void append_stats(Row& row, const Stats& stats) {
  for (const Stat& stat : stats.all()) {
    if (!stat.value) continue;
    if (stat.format == Format::kReal) row.emplace_back(stat.name, *stat.value);
    if (stat.format == Format::kCount && *stat.value > 0)
      row.emplace_back(stat.name, static_cast<int64_t>(std::llround(*stat.value)));
  }
}

}  // namespace

bool Logger::Step::is_logged(const MetricsKeys& keys, int64_t last_step) const {
  return number == 1 || number == last_step || number % keys.log_freq == 0 || skipped || stops ||
         !validation.empty() || !remarks.empty();
}

Logger::Logger(const MetricsKeys& keys, const io::Path& folder, Scale scale, int64_t last_step,
               Log log)
    : scale_(std::move(scale)), log_(std::move(log)) {
  add_sink(json_lines_sink(folder / kMetricsFile, last_step));
  if (keys.enable_tensorboard) add_sink(tensorboard_sink(folder / keys.save_tb_folder, last_step));
}

void Logger::write(const Step& step, const Stats& stats, const Costs& costs) {
  follow_pace(costs);
  const double job_wps = static_cast<double>(costs.steps.tokens) / costs.steps.seconds;
  const double wps = job_wps / scale_.world_size;
  const double flops = wps * static_cast<double>(scale_.flops_per_token);
  const Speed speed{.wps = wps, .tflops = flops / 1e12, .mfu = 100 * flops / scale_.peak_flops};
  Row row{{"loss", stats.loss},
          {"grad_norm", stats.grad_norm},
          {"lr", step.lr},
          {"tokens_seen", step.tokens_seen},
          {"step_seconds", costs.step_seconds()},
          {"wps", wps},
          {"job_wps", job_wps},
          {"tflops", speed.tflops},
          {"mfu", speed.mfu},
          {"max_loss", step.max_loss},
          {"max_grad_norm", step.max_grad_norm},
          {kTimestampField, costs.timestamp}};
  costs.append_to(row);
  append_stats(row, stats);
  if (step.skipped) row.emplace_back("skipped", int64_t{1});
  row.insert(row.end(), step.validation.begin(), step.validation.end());
  row.insert(row.end(), step.remarks.begin(), step.remarks.end());
  for (const auto& sink : sinks_) sink->write(step.number, row);
  print(step, stats, speed, costs.run.memory.total());
  print_costs_if_due(step, costs);
  print_validation(step.number, step.validation);
}

// The pace is a moving mean over about 50 steps, from which the slow first ones drop out at once.
void Logger::follow_pace(const Costs& costs) {
  const int64_t steady = costs.steps.count - costs.startup.count;
  const TimedSteps left_out = steady > 0 ? costs.startup : TimedSteps();
  const double seconds_per_token = (costs.steps.seconds - left_out.seconds) /
                                   static_cast<double>(costs.steps.tokens - left_out.tokens);
  steps_timed_ += steady;
  const auto window = static_cast<double>(std::min<int64_t>(steps_timed_, 50));
  const double weight = steady > 0 ? std::min(1.0, static_cast<double>(steady) / window) : 1;
  typical_seconds_per_token_ += weight * (seconds_per_token - typical_seconds_per_token_);
}

void Logger::print_costs_if_due(const Step& step, const Costs& costs) {
  constexpr int64_t kLinesBetween = 10;
  const bool is_due = costs.startup.count == 0 && steady_lines_++ % kLinesBetween == 0;
  if (!is_due && step.number != scale_.steps && !step.stops) return;
  for (const std::string& line : costs.describe(scale_.stage_names)) log_.info(line);
}

void Logger::write_validation(int64_t step, int64_t tokens_seen, const Row& validation) {
  if (validation.empty()) return;
  Row row{{"tokens_seen", tokens_seen}, {kTimestampField, seconds_since_1970()}};
  row.insert(row.end(), validation.begin(), validation.end());
  for (const auto& sink : sinks_) sink->write(step, row);
  print_validation(step, validation);
}

void Logger::close(Sink::Ending ending) const {
  for (const auto& sink : sinks_) sink->close(ending);
}

void Logger::print(const Step& step, const Stats& stats, const Speed& speed, double memory) const {
  std::string shown;
  for (const Stat& stat : stats.all()) {
    if (stat.value && stat.decimals)
      shown += concat("  ", stat.name, ": ", fixed(*stat.value, *stat.decimals));
  }
  const double memory_share = memory / static_cast<double>(scale_.memory_bytes);
  log_.info("step: ", step.number, "  ", log_.highlighted("loss: " + fixed(stats.loss, 4)), shown,
            "  grad_norm: ", fixed(stats.grad_norm, 4), "  memory: ", fixed(memory / 0x1p30, 2),
            "GiB(", fixed(100 * memory_share, 2), "%)  wps: ", with_commas(std::llround(speed.wps)),
            "  tflops: ", fixed(speed.tflops, 2), "  mfu: ", fixed(speed.mfu, 2),
            "%  progress: ", 100 * step.number / scale_.steps,
            "%  left: ", duration(step.tokens_left * typical_seconds_per_token_),
            "  lr: ", concat(std::setprecision(4), step.lr));
}

void Logger::print_validation(int64_t step, const Row& validation) const {
  if (validation.empty()) return;
  constexpr std::string_view kOfSet = "val_loss/";
  std::string results;
  for (const auto& [name, value] : validation) {
    if (name.starts_with("accuracy_normalized/")) continue;
    const std::string result = concat(name.substr(name.starts_with(kOfSet) ? kOfSet.size() : 0),
                                      ": ", fixed(std::get<double>(value), 4));
    results += "  " + (name == "val_loss" ? log_.highlighted(result) : result);
  }
  log_.info("validated step ", step, results);
}

}  // namespace meshtrain::report
