#include "trainer/report/metrics.h"

#include <cmath>

#include "io/json.h"
#include "optim/schedule.h"

namespace meshtrain::trainer {
namespace {

io::File open_up_to(const io::Path& path, int64_t last_step) {
  std::string kept;
  if (last_step > 0 && std::filesystem::exists(path)) {
    std::istringstream lines(io::read_file(path));
    for (std::string line; std::getline(lines, line);) {
      // A line that a kill cut short does not parse.
      const io::Json row = io::parse_json_or_null(line);
      const bool has_step = row.is_object() && row.contains("step") && row["step"].is_number();
      if (has_step && row["step"] <= last_step) kept += line + "\n";
    }
  }
  io::replace_file(path, kept);
  return io::File::update(path);
}

}  // namespace

Metrics::Metrics(const Config& config, Scale scale, int64_t last_step, Log log)
    : config_(&config),
      scale_(scale),
      log_(std::move(log)),
      file_(open_up_to(io::Path(config.job.dump_folder) / kMetricsFile, last_step)),
      file_size_(file_.size()) {
  if (config.metrics.enable_tensorboard) {
    tensorboard_.emplace(io::Path(config.job.dump_folder) / config.metrics.save_tb_folder,
                         last_step + 1);
  }
}

void Metrics::record(const Progress& progress, const StepTotals& totals, double seconds,
                     bool skipped, const std::vector<SetLoss>& validation) {
  // A moving mean, from which the slow first step drops out at once.
  const auto window = static_cast<double>(std::clamp<int64_t>(steps_timed_++, 1, 50));
  typical_seconds_ += (seconds - typical_seconds_) / window;
  const Config::Training& training = config_->training;
  const int64_t step = progress.step;
  const bool due = step == 1 || step == training.steps || step % config_->metrics.log_freq == 0;
  if (!due && !skipped && validation.empty()) return;

  const double wps = static_cast<double>(training.global_batch_size * training.seq_len) / seconds /
                     Layout::of(*config_).world_size();
  const double flops = wps * static_cast<double>(scale_.flops_per_token);
  const double mfu = 100 * flops / scale_.peak_flops;
  const double memory_gib = totals.memory_bytes / 0x1p30;
  nlohmann::ordered_json row{{"step", step},
                             {"loss", totals.loss},
                             {"grad_norm", totals.grad_norm},
                             {"lr", learning_rate(*config_, step)},
                             {"tokens_seen", progress.tokens_seen},
                             {"step_seconds", seconds},
                             {"wps", wps},
                             {"tflops", flops / 1e12},
                             {"mfu", mfu},
                             {"memory_gib", memory_gib},
                             {"data_wait_seconds", totals.data_seconds},
                             {"comm_wait_seconds", totals.communication_seconds}};
  for (size_t axis = 0; axis < kAxes.size(); ++axis) {
    const int64_t bytes = totals.bytes_sent.at(axis);
    if (bytes > 0) row[concat("bytes_sent/", kAxes.at(axis).name)] = bytes;
  }
  if (skipped) row["skipped"] = 1;
  std::string by_set;
  if (!validation.empty()) row["val_loss"] = mean_loss(validation);
  for (const SetLoss& set : validation) {
    if (set.name.empty()) continue;
    row["val_loss/" + set.name] = set.loss;
    by_set += concat("  ", set.name, ": ", fixed(set.loss, 4));
  }
  const std::string line = row.dump() + "\n";
  file_.write(file_size_, line);
  file_size_ += std::ssize(line);
  if (tensorboard_) {
    std::vector<std::pair<std::string, double>> scalars;
    for (const auto& [name, value] : row.items()) {
      if (name != "step") scalars.emplace_back(name, value);
    }
    tensorboard_->write(step, scalars);
  }

  const double memory_share = totals.memory_bytes / static_cast<double>(scale_.memory_bytes);
  log_.info("step: ", step, "  ", log_.highlighted("loss: " + fixed(totals.loss, 4)),
            "  grad_norm: ", fixed(totals.grad_norm, 4), "  memory: ", fixed(memory_gib, 2), "GiB(",
            fixed(100 * memory_share, 2), "%)  wps: ", with_commas(std::llround(wps)),
            "  tflops: ", fixed(flops / 1e12, 2), "  mfu: ", fixed(mfu, 2),
            "%  progress: ", 100 * step / training.steps,
            "%  left: ", duration(typical_seconds_ * static_cast<double>(training.steps - step)));
  if (validation.empty()) return;
  log_.info("validated step ", step, "  ",
            log_.highlighted("val_loss: " + fixed(mean_loss(validation), 4)), by_set);
}

}  // namespace meshtrain::trainer
