#include "trainer/report/metrics.h"

#include <algorithm>
#include <cmath>

#include "trainer/report/detail/file_sinks.h"

namespace meshtrain::trainer {

Metrics::Metrics(Options options, Scale scale, int64_t last_step, Log log)
    : options_(std::move(options)), scale_(scale), log_(std::move(log)) {
  add_sink(json_lines_sink(options_.file, last_step));
  if (options_.tensorboard_folder.empty()) return;
  add_sink(tensorboard_sink(options_.tensorboard_folder, last_step));
}

Metrics::Speed Metrics::speed_of(double seconds) const {
  const double wps = static_cast<double>(options_.tokens_per_step) / seconds / options_.world_size;
  const double flops = wps * static_cast<double>(scale_.flops_per_token);
  return {.wps = wps, .tflops = flops / 1e12, .mfu = 100 * flops / scale_.peak_flops};
}

void Metrics::record(const Progress& progress, const StepTotals& totals, double seconds,
                     bool skipped, const std::vector<SetLoss>& validation) {
  // A moving mean, from which the slow first step drops out at once.
  const auto window = static_cast<double>(std::clamp<int64_t>(steps_timed_++, 1, 50));
  typical_seconds_ += (seconds - typical_seconds_) / window;
  const int64_t step = progress.step;
  const bool due = step == 1 || step == options_.steps || step % options_.log_freq == 0;
  if (!due && !skipped && validation.empty()) return;

  const Speed speed = speed_of(seconds);
  MetricsRow row{{"loss", totals.loss},
                 {"grad_norm", totals.grad_norm},
                 {"lr", options_.schedule.lr_at(step)},
                 {"tokens_seen", progress.tokens_seen},
                 {"step_seconds", seconds},
                 {"wps", speed.wps},
                 {"tflops", speed.tflops},
                 {"mfu", speed.mfu},
                 {"memory_gib", totals.memory_bytes / 0x1p30},
                 {"data_wait_seconds", totals.data_seconds},
                 {"comm_wait_seconds", totals.communication_seconds}};
  for (const auto& [field, value] : totals.loss_terms) row.emplace_back(field, value);
  for (size_t axis = 0; axis < kAxes.size(); ++axis) {
    const int64_t bytes = totals.bytes_sent.at(axis);
    if (bytes > 0) row.emplace_back(concat("bytes_sent/", kAxes.at(axis).name), bytes);
  }
  if (skipped) row.emplace_back("skipped", int64_t{1});
  if (!validation.empty()) row.emplace_back("val_loss", mean_loss(validation));
  for (const SetLoss& set : validation) {
    if (!set.name.empty()) row.emplace_back("val_loss/" + set.name, set.loss);
  }
  for (const auto& sink : sinks_) sink->write(step, row);
  print(step, totals, speed, validation);
}

void Metrics::print(int64_t step, const StepTotals& totals, const Speed& speed,
                    const std::vector<SetLoss>& validation) const {
  std::string terms;
  for (const auto& [field, value] : totals.loss_terms) {
    terms += concat("  ", field, ": ", fixed(value, 4));
  }
  const double memory_share = totals.memory_bytes / static_cast<double>(scale_.memory_bytes);
  log_.info("step: ", step, "  ", log_.highlighted("loss: " + fixed(totals.loss, 4)), terms,
            "  grad_norm: ", fixed(totals.grad_norm, 4),
            "  memory: ", fixed(totals.memory_bytes / 0x1p30, 2), "GiB(",
            fixed(100 * memory_share, 2), "%)  wps: ", with_commas(std::llround(speed.wps)),
            "  tflops: ", fixed(speed.tflops, 2), "  mfu: ", fixed(speed.mfu, 2),
            "%  progress: ", 100 * step / options_.steps,
            "%  left: ", duration(typical_seconds_ * static_cast<double>(options_.steps - step)));
  if (validation.empty()) return;
  std::string by_set;
  for (const SetLoss& set : validation) {
    if (!set.name.empty()) by_set += concat("  ", set.name, ": ", fixed(set.loss, 4));
  }
  log_.info("validated step ", step, "  ",
            log_.highlighted("val_loss: " + fixed(mean_loss(validation), 4)), by_set);
}

}  // namespace meshtrain::trainer
