#include "trainer/train.h"

#include "data/prefetcher.h"
#include "device/memory.h"
#include "diagnostics/stopwatch.h"
#include "trainer/setup/agreement.h"
#include "trainer/config/format.h"
#include "trainer/state/dump_folder.h"
#include "trainer/setup/hardware.h"
#include "trainer/step/health.h"
#include "trainer/setup/detail/kernel_choice.h"
#include "trainer/report/metrics.h"
#include "trainer/planning/memory_check.h"
#include "trainer/state/saver.h"
#include "trainer/step/validation.h"

namespace meshtrain::trainer {
namespace {

void describe_data(const Job& job, const Log& log) {
  const Config::Training& training = job.config.training;
  const std::vector<double> epochs =
      job.samples.epochs(std::min(training.steps, INT64_MAX / training.global_batch_size) *
                         training.global_batch_size);
  for (size_t i = 0; i < job.sources.size(); ++i) {
    const Dataset& source = job.sources[i];
    log.info("data: ", source.summary, source.weight ? concat(", weight ", *source.weight) : "",
             ", ", fixed(epochs[i], 2), " epochs");
  }
  for (const Dataset& set : job.validation) {
    log.info("validation: ", set.summary, "; ",
             with_commas(validated_samples(job.config, set.corpus)), " samples every ",
             job.config.validation.freq, " steps");
  }
}

void describe(const Job& job, const Engine& engine, const Log& log) {
  const Config& config = job.config;
  const Config::Training& training = config.training;
  if (config.job.print_config) log.info(to_toml(config));
  log.info("job: ", config.job.description, ", writing to ", config.job.dump_folder);
  log.info("model: ", config.model.name, config.model.flavor.empty() ? "" : " ",
           config.model.flavor, ", ", with_commas(engine.model().parameter_count()), " parameters");
  describe_data(job, log);
  const Layout layout = Layout::of(config);
  const int64_t passes =
      training.global_batch_size / training.local_batch_size / layout.data_parallel();
  log.info("layout: ", layout.describe(), "; ", training.global_batch_size, " samples of ",
           training.seq_len, " tokens a step",
           passes > 1 ? concat(", in ", passes, " passes") : "");
}

parallel::Group everyone_if_agreed(const Job& job, parallel::World& world,
                                   const std::string& version) {
  parallel::Group everyone = world.everyone(concat(parallel::kSlowGroup, " start and end"));
  if (everyone.size() > 1) check_ranks_agree(job, version, everyone);
  return everyone;
}

class Run {
 public:
  Run(const Job& job, parallel::World& world, const Process& process, const Log& log)
      : job_(&job),
        world_(&world),
        log_(log),
        lock_(world.rank() == 0 ? std::optional(claim_dump_folder(job.config, job.start))
                                : std::nullopt),
        everyone_(everyone_if_agreed(job, world, process.version)),
        hardware_(set_up_hardware(job.config, process.device, process.ranks_on_this_machine,
                                  everyone_, log)),
        engine_(job.config, world, hardware_.compute),
        prefetcher_(
            [&job](int64_t position, std::span<int64_t> into) { job.samples.read(position, into); },
            job.config.training.seq_len + 1, job.config.training.global_batch_size,
            engine_.step_batches().own_samples()),
        saver_(job, engine_,
               job.config.checkpoint.enable
                   ? world.everyone(concat(parallel::kSlowGroup, " checkpoints"))
                   : parallel::Group(),
               log),
        guard_(job.config.training, log),
        symptoms_(sizes_of(job.config.model).vocab_size, log),
        fallbacks_(everyone_, log) {
    if (process.device.is_cuda())
      check_gpu_memory_left(job.config, world.rank(), process.device.index());
    describe(job, engine_, log);
    progress_ = restore(job, engine_, everyone_, log);
    if (job.start.resumes()) saved_step_ = progress_.step;
    if (world.rank() == 0) open_dump_folder();
    everyone_.barrier();
  }

  int until_done_or_stopped(const std::function<int()>& stop_signal) {
    const Config& config = job_->config;
    if (progress_.step >= config.training.steps && progress_.step > 0) {
      log_.info("nothing is left to train. Raise training.steps above ", progress_.step,
                " to go on");
    }
    int signal = 0;
    bool save_is_due = false;
    while (signal == 0 && progress_.step < config.training.steps) {
      signal = step(stop_signal);
      save_is_due = save_is_due || progress_.step % config.checkpoint.interval == 0;
      // The weights may be why steps are skipped, and must not push a good checkpoint out.
      if (save_is_due && !guard_.skipped_last()) {
        save();
        save_is_due = false;
      }
      saver_.poll();
    }
    save();
    saver_.finish();
    fallbacks_.report();
    everyone_.barrier();
    world_->activity().finish();
    const bool done = progress_.step >= config.training.steps;
    if (done && config.checkpoint.enable && config.checkpoint.last_save_in_hf) {
      saver_.export_last(progress_.step);
    }
    if (!done) log_.info("stopped on request after step ", progress_.step);
    return done ? 0 : signal;
  }

  /// Gives a background save the time that the report of an error can wait.
  void let_save_end() const { saver_.wait_at_most(std::chrono::seconds(2)); }

 private:
  void open_dump_folder() {
    const Config& config = job_->config;
    if (!job_->start.resumes()) spare_earlier_metrics(config, log_);
    Config as_run = config;
    if (hardware_.compute.dtype() == at::kFloat &&
        config.training.mixed_precision_param != "float32") {
      as_run.debug.cpu_bfloat16 = "off";
    }
    write_resolved_config(as_run, log_);
    const Metrics::Scale scale{
        .flops_per_token = engine_.model().flops_per_token(config.training.seq_len),
        .peak_flops = hardware_.peak_flops,
        .memory_bytes = device::total_memory_bytes(hardware_.compute.device())};
    metrics_.emplace(config, scale, progress_.step, log_);
  }

  /// Returns the signal that any rank has had.
  int step(const std::function<int()>& stop_signal) {
    const Config::Profiling& profiling = job_->config.profiling;
    const int64_t number = progress_.step + 1;
    const bool traced = profiling.enable_profiling && number % profiling.profile_freq == 0;
    if (traced) world_->trace().start();
    world_->activity().begin_step(number);
    // A request to stop does not put it off, or the resumed run would lack this step's loss.
    const bool validates = number % job_->config.validation.freq == 0;
    const bool brings_new_shapes =
        !has_stepped_ || (validates && !has_validated_ && !job_->validation.empty());
    if (brings_new_shapes) allow_time_for_first_use();

    const Stopwatch stopwatch;
    const int64_t first = next_sample(job_->config, progress_.tokens_seen);
    const StepTotals totals = engine_.compute_gradients(
        [&](int64_t sample, std::span<int64_t> into) { prefetcher_.read(first, sample, into); },
        stop_signal);
    const bool applied = guard_.admits(number, totals);
    if (applied) engine_.update(number, totals);
    progress_ = {.step = number, .tokens_seen = progress_.tokens_seen + engine_.tokens_per_step()};
    const double seconds = stopwatch.seconds();
    if (traced) write_trace();
    if (applied) symptoms_.observe(totals, engine_);

    const auto losses =
        validates ? validate(*job_, engine_, world_->rank()) : std::vector<SetLoss>();
    if (brings_new_shapes) end_first_use(validates);
    if (metrics_) metrics_->record(progress_, totals, seconds, !applied, losses);
    if (const auto reason = guard_.reason_to_stop(number, engine_)) give_up(*reason);
    return totals.stop_signal;
  }

  /// Libraries load, compile and connect when they first see a shape, which can take minutes.
  void allow_time_for_first_use() const {
    const Config::Comm& comm = job_->config.comm;
    world_->set_timeout(
        std::chrono::seconds(std::max(comm.init_timeout_seconds, comm.train_timeout_seconds)));
  }

  void end_first_use(bool validated) {
    has_stepped_ = true;
    has_validated_ = has_validated_ || validated;
    world_->set_timeout(std::chrono::seconds(job_->config.comm.train_timeout_seconds));
    fallbacks_.report();
  }

  /// All ranks together, once rank 0 has logged the step and any earlier save is whole.
  [[noreturn]] void give_up(const std::string& reason) {
    saver_.finish();
    everyone_.barrier();
    throw Error(reason);
  }

  void write_trace() {
    const std::vector<std::string> ranks =
        everyone_.collect(world_->trace().finish(world_->rank()));
    if (world_->rank() != 0) return;
    const Config& config = job_->config;
    const io::Path folder = io::Path(config.job.dump_folder) / config.profiling.save_traces_folder;
    const io::Path file = folder / concat("step-", progress_.step, ".json");
    io::make_folder(folder);
    io::replace_file(file, trace_document(ranks));
    log_.info("traced ", file.string());
  }

  void save() {
    if (!job_->config.checkpoint.enable || saved_step_ == progress_.step) return;
    if (const auto name = engine_.first_non_finite_weight()) {
      give_up(concat("step ", progress_.step, " is not saved, because ", *name,
                     " is not finite. Try a lower optimizer.lr"));
    }
    saver_.save(progress_, guard_.skipped_last() ? Saver::Older::kKeep : Saver::Older::kPrune);
    saved_step_ = progress_.step;
  }

  const Job* job_;
  parallel::World* world_;
  Log log_;
  std::optional<io::File> lock_;
  parallel::Group everyone_;
  Hardware hardware_;
  Engine engine_;
  data::Prefetcher prefetcher_;
  Saver saver_;
  StepGuard guard_;
  Symptoms symptoms_;
  FallbackLog fallbacks_;
  bool has_stepped_ = false;
  bool has_validated_ = false;
  Progress progress_;
  int64_t saved_step_ = -1;
  std::optional<Metrics> metrics_;
};

}  // namespace

int train(const Job& job, parallel::World& world, const Process& process, const Log& log) {
  auto run = std::make_unique<Run>(job, world, process, log);
  try {
    return run->until_done_or_stopped(process.stop_signal);
  } catch (const std::exception& error) {
    // Destroying it would wait for a background save, however slow, or for a rank that is lost.
    const Run* const abandoned = run.release();
    if (dynamic_cast<const PeerError*>(&error) == nullptr) abandoned->let_save_end();
    throw;
  }
}

}  // namespace meshtrain::trainer
