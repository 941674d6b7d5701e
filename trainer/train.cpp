#include "trainer/train.h"

#include "data/data_loader.h"
#include "device/memory.h"
#include "io/hash.h"
#include "job/agreement.h"
#include "job/pipeline_plan.h"
#include "job/restore.h"
#include "job/saving.h"
#include "nn/random_state.h"
#include "report/logger.h"
#include "report/mlflow_sink.h"
#include "trainer/accountant.h"
#include "trainer/describe.h"
#include "trainer/evaluator.h"
#include "trainer/hardware.h"
#include "trainer/health.h"
#include "trainer/kernel_choice.h"
#include "trainer/launch_site.h"
#include "trainer/layer_stats.h"
#include "trainer/meters.h"
#include "trainer/micro_batches.h"
#include "trainer/optimizer.h"
#include "trainer/profiler.h"
#include "trainer/timeouts.h"

namespace meshtrain::trainer {
namespace {

using Older = checkpoint::Checkpointer::Older;
using parallel::Part;

/// The parts of a run on one rank, and the loop that calls them. All ranks make the same calls.
class Trainer {
 public:
  /// Sets the parts up in the order of the members.
  Trainer(const job::JobSpec& spec, parallel::World& world, const Process& process, const Log& log);

  int run();
  /// Gives a background save and the metrics as much time as the report of an error can wait.
  void flush();
  [[nodiscard]] const Profiler& profiler() const { return profiler_; }

 private:
  [[nodiscard]] bool has_steps_left() const { return state_.step < spec_->run.steps; }
  [[nodiscard]] parallel::StateDict state_dict(StateUse use) const;
  [[nodiscard]] job::RunState restore(const Process& process);
  void open_logger(report::LaunchSite site);
  [[nodiscard]] Request local_request(int signal) const;

  [[nodiscard]] const parallel::Ledger& ledger() const { return model_.world().ledger(); }
  [[nodiscard]] data::Batch next_batch(int64_t step);
  void seed_generators(const std::string& purpose) const;
  report::Stats forward_backward(int64_t step, const data::Batch& batch,
                                 const StepOptions& options);
  [[nodiscard]] std::string find_overflow(int64_t step, const data::Batch& batch,
                                          report::Stats& stats);
  void update(int64_t step, const report::Stats& stats);
  void advance(int64_t step);
  void skip_batch(int64_t step);
  [[nodiscard]] report::Row validate_if_due(int64_t step);
  void validate_without_step();
  void save_if_due(int64_t step);
  void write_metrics(report::Logger::Step step, const report::Stats& stats);

  void abort_if_unhealthy();
  void abort_if_a_file_failed();
  [[nodiscard]] std::string save_before_aborting();
  void finish();
  void close_logs(report::Sink::Ending ending);

  const job::JobSpec* spec_;
  Log log_;
  job::DumpFolder folder_;
  parallel::Group world_group_;  ///< It runs on the host, and may wait long for a disk.
  Hardware hardware_;
  ParallelModel model_;
  Optimizer optimizer_;
  /// It connects before the slow load, since a rank that dies during a connect is noticed late.
  parallel::Group checkpoint_group_;
  Accountant accountant_;  ///< It connects a group too.
  job::RunState state_;
  data::DataLoader loader_;
  std::unique_ptr<checkpoint::Checkpointer> checkpointer_;
  HealthMonitor monitor_;
  Evaluator evaluator_;
  FileFailures failures_;
  Profiler profiler_;
  Timeouts timeouts_;
  FallbackLog fallbacks_;
  std::optional<report::Logger> logger_;  ///< Only rank 0 has one.
};

int Trainer::run() {
  accountant_.start();
  const job::StartingPoint& start = spec_->start;
  if (start.kind != job::StartingPoint::Kind::kSeed && !start.restores_state())
    validate_without_step();
  Request request;
  while (state_.step < spec_->last_step_of_launch() && request.kind != Request::Kind::kStop) {
    const int64_t step = state_.step + 1;
    if (loader_.starts_stage(step)) state_.recent.start_afresh();
    if (loader_.skips(step)) {
      skip_batch(step);
      continue;
    }
    LayerStats layers(model_, step, spec_->metrics.layer_stats_freq);
    profiler_.start_if_due(step);
    timeouts_.begin_step(step, evaluator_.is_due(step));

    const data::Batch batch = next_batch(step);
    report::Stats stats = forward_backward(step, batch, {.probe = layers.probe()});
    request = Request::agreed_in(stats);
    if (request.kind == Request::Kind::kAbort) abort_if_a_file_failed();
    layers.note_gradients();
    const std::string overflow = stats.is_finite() ? "" : find_overflow(step, batch, stats);
    const Verdict verdict = monitor_.judge(step, stats, overflow);
    if (verdict.apply) update(step, stats);
    advance(step);
    report::Logger::Step row{
        .number = step, .skipped = !verdict.apply, .stops = request.kind == Request::Kind::kStop};

    profiler_.write_if_due(step, failures_);
    checkpointer_->note_step(verdict.apply);
    if (verdict.is_spike) row.remarks.emplace_back("spike", int64_t{1});
    layers.add_to(row.remarks, stats, world_group_);
    if (verdict.apply) monitor_.look_for_symptoms(stats);
    // A request to stop does not put validation off, or the resumed run would lack this step's.
    row.validation = validate_if_due(step);
    if (timeouts_.end_new_shapes()) fallbacks_.report();
    write_metrics(std::move(row), stats);
    abort_if_unhealthy();
    if (request.kind == Request::Kind::kSave) checkpointer_->request_save();
    save_if_due(step);
  }
  finish();
  return has_steps_left() ? request.signal : 0;
}

// Setting up.

parallel::Group connect_if_agreed(const job::JobSpec& spec, parallel::World& world,
                                  const std::string& version) {
  parallel::Group world_group = world.control_group("start and end");
  job::check_ranks_agree(spec, version, world_group);
  return world_group;
}

Trainer::Trainer(const job::JobSpec& spec, parallel::World& world, const Process& process,
                 const Log& log)
    : spec_(&spec),
      log_(log),
      folder_(spec, world.rank()),
      world_group_(connect_if_agreed(spec, world, process.version)),
      hardware_(set_up_hardware(spec.step, process.device, process.ranks_on_this_machine,
                                world_group_, log)),
      model_(spec.step, world, hardware_.compute),
      optimizer_(model_),
      checkpoint_group_(spec.checkpoints.saves() ? world.control_group("checkpoints")
                                                 : parallel::Group()),
      accountant_(model_, optimizer_),
      state_(restore(process)),
      loader_(spec.data, training_batch(spec.step, world.rank()), state_.data, state_.step),
      checkpointer_(job::make_checkpointer(
          spec, state_, folder_, model_.model(),
          {.state_dict = [this] { return state_dict(StateUse::kSave); },
           .first_non_finite_weight = [this] { return first_non_finite_weight(model_); }},
          checkpoint_group_, log)),
      monitor_(spec.health, model_, state_, *checkpointer_, log),
      evaluator_(spec),
      failures_(world_group_, std::bind_front(&job::DumpFolder::note_changed_data, &folder_)),
      profiler_(spec.profiling, folder_.path(), process.device, world_group_, log),
      timeouts_(spec.comm, world),
      fallbacks_(world_group_, log) {
  state_.data = loader_.state();
  measure_expert_load(model_);
  model_.add_meter([this, stop_signal = process.stop_signal](report::Stats& stats) {
    local_request(stop_signal ? stop_signal() : 0).add_to(stats);
  });
  report::LaunchSite site = launch_site(process, world_group_);
  if (world.rank() == 0) open_logger(std::move(site));
  world_group_.barrier();
  if (!has_steps_left() && state_.step > 0)
    log.info("nothing is left to train. Raise training.steps above ", state_.step, " to go on");
}

parallel::StateDict Trainer::state_dict(StateUse use) const {
  parallel::StateDict tensors = model_.state_dict(use);
  tensors.merge(optimizer_.state_dict(use));
  return tensors;
}

job::RunState Trainer::restore(const Process& process) {
  if (process.check_memory_left) process.check_memory_left();
  if (world_group_.rank() == 0) log_.copy_to(folder_.path() / job::kLogFile);
  describe(*spec_, model_.model(), log_);
  for (const std::string& line : process.stage_lines) log_.info(line);
  return job::restore(*spec_, model_.model(), model_.sharded(), state_dict(StateUse::kLoad),
                      world_group_, log_);
}

std::vector<std::string> stage_names(const job::MeshSpec& mesh) {
  std::vector<std::string> names(mesh.layout.pp);
  for (int rank = 0; rank < mesh.layout.pp; ++rank)
    names[rank] = job::describe_stages(mesh.pipeline, rank);
  return names;
}

void Trainer::open_logger(report::LaunchSite site) {
  const io::Table config =
      folder_.open(state_.step, hardware_.compute.dtype().toScalarType(), std::move(site), log_);
  const report::Logger::Scale scale{
      .steps = spec_->run.steps,
      .world_size = world_group_.size(),
      .flops_per_token = model_.model().flops_per_token(spec_->data.keys.seq_len),
      .peak_flops = hardware_.peak_flops,
      .memory_bytes = device::total_memory_bytes(model_.device()),
      .stage_names = stage_names(spec_->step.mesh)};
  report::Logger& logger =
      logger_.emplace(spec_->metrics, folder_.path(), scale, state_.step, log_);
  if (spec_->metrics.mlflow_uri.empty()) return;
  logger.add_sink(report::mlflow_sink(spec_->metrics,
                                      {.folder = folder_.path(),
                                       .description = spec_->run.description,
                                       .config = config,
                                       .can_resume = spec_->checkpoints.enable},
                                      log_));
}

// The parts of a step.

Request Trainer::local_request(int signal) const {
  if (failures_.on_this_rank()) return {.kind = Request::Kind::kAbort};
  if (signal != 0) return {.kind = Request::Kind::kStop, .signal = signal};
  return {.kind = checkpointer_->clock_is_due() ? Request::Kind::kSave : Request::Kind::kGoOn};
}

data::Batch Trainer::next_batch(int64_t step) {
  ledger().enter(Part::kData);
  data::Batch batch = loader_.next(step);
  ledger().enter(Part::kOther);
  failures_.note(batch.error);
  return batch;
}

void Trainer::seed_generators(const std::string& purpose) const {
  nn::seed_generators(io::hash(purpose, spec_->step.compute.seed), model_.device());
}

report::Stats Trainer::forward_backward(int64_t step, const data::Batch& batch,
                                        const StepOptions& options) {
  // Dropout differs from rank to rank, and a resume on the same mesh draws the same masks.
  seed_generators(concat("step ", step, " on rank ", world_group_.rank()));
  ledger().enter(Part::kCompute);
  report::Stats stats = model_.forward_backward(batch, options);
  ledger().enter(Part::kOther);
  ledger().settle();
  return stats;
}

/// Watching every operation is too slow for every step, so one that is not finite is run again.
std::string Trainer::find_overflow(int64_t step, const data::Batch& batch, report::Stats& stats) {
  // Tokens that are not finite go to whichever expert comes first, which depends on the mesh.
  if (report::Stat* load = stats.find(kExpertLoad)) load->value = NAN;
  nn::Probe probe(nn::Probe::Purpose::kOverflow);
  forward_backward(step, batch, {.probe = &probe});
  return origin_of_overflow(probe, model_, world_group_);
}

void Trainer::update(int64_t step, const report::Stats& stats) {
  // All ranks get the same random state, so that replicas stay equal.
  seed_generators(concat("update ", step));
  ledger().enter(Part::kOptimizer);
  optimizer_.step(step, state_.schedule.value_or(spec_->schedule).lr_at(step), stats);
  // The step's time must cover the update, which a GPU has only queued so far.
  device::synchronize(model_.device());
  ledger().enter(Part::kOther);
}

void Trainer::advance(int64_t step) {
  loader_.advance(step);
  state_.step = step;
  // The order of samples, which may be large, does not change during a run.
  state_.data.tokens_seen = loader_.state().tokens_seen;
  state_.data.left_out = loader_.state().left_out;
}

void Trainer::skip_batch(int64_t step) {
  advance(step);
  log_.info("step ", step, " is left out (training.skip_batches)");
  if (!has_steps_left() && step > spec_->start.state.step) validate_without_step();
  save_if_due(step);
}

report::Row Trainer::validate_if_due(int64_t step) {
  report::Row row;
  if (evaluator_.is_due(step))
    accountant_.leave_out([&] { row = evaluator_.run_if_due(step, model_, failures_); });
  return row;
}

void Trainer::save_if_due(int64_t step) {
  const auto save_or_poll = [&] { checkpointer_->save_if_due(step); };
  checkpointer_->will_save(step) ? accountant_.leave_out(save_or_poll) : save_or_poll();
}

/// Validates the weights that the run was given, or those of a last step that was left out.
void Trainer::validate_without_step() {
  timeouts_.begin_validation();
  const report::Row validation = validate_if_due(state_.step);
  timeouts_.end_new_shapes();
  failures_.attempt([&] {
    if (logger_) logger_->write_validation(state_.step, state_.data.tokens_seen, validation);
  });
  abort_if_a_file_failed();
}

double tokens_after(int64_t step, const data::RunOrder& order, const job::JobSpec& spec) {
  const int64_t last = spec.run.steps;
  if (order.knows(step) && step < last) return order.tokens_of(step + 1, last);
  return static_cast<double>(last - step) *
         static_cast<double>(spec.data.keys.global_batch_size * spec.data.keys.seq_len);
}

void Trainer::write_metrics(report::Logger::Step step, const report::Stats& stats) {
  const job::LossAndNorm latest{.loss = stats.loss, .grad_norm = stats.grad_norm};
  const job::LossAndNorm peak = latest.max(state_.unlogged_peak.value_or(latest));
  state_.unlogged_peak = peak;
  if (!step.is_logged(spec_->metrics, spec_->run.steps)) {
    accountant_.end_step(stats.tokens);
    return;
  }
  const std::optional<report::Costs> costs = accountant_.end_logged_step(stats.tokens);
  if (!costs || !logger_) return;
  monitor_.look_for_slow_rank(*costs);
  step.max_loss = peak.loss;
  step.max_grad_norm = peak.grad_norm;
  step.lr = state_.schedule.value_or(spec_->schedule).lr_at(step.number);
  step.tokens_seen = state_.data.tokens_seen;
  step.tokens_left = tokens_after(step.number, state_.data.order, *spec_);
  failures_.attempt([&] {
    logger_->write(step, stats, *costs);
    state_.unlogged_peak.reset();
  });
}

// The ways to end.

void Trainer::abort_if_unhealthy() {
  if (const auto reason = monitor_.reason_to_stop()) {
    checkpointer_->wait();
    world_group_.barrier();
    throw Error(*reason);
  }
  // A run that has diverged is saved, so that a restart sees the same steps and is refused.
  if (const auto reason = job::divergence_in(state_, spec_->step.model.sizes.vocab_size))
    throw Error(*reason, save_before_aborting());
}

void Trainer::abort_if_a_file_failed() {
  const std::optional<FileFailures::Failure> failure = failures_.on_any_rank();
  if (!failure) return;
  const std::string reason = failure->message + save_before_aborting();
  // The log's file gets no InputError, since most of those come before the run has its folder.
  if (failure->is_final) log_.info("stopping: ", reason);
  flush();
  world_group_.barrier();
  // The other ranks wait here until they hear of the error, so that it names the right rank.
  if (failure->rank != world_group_.rank()) world_group_.barrier();
  if (failure->is_final) throw InputError(reason);
  throw Error(reason);
}

/// Saves without pushing an older checkpoint out, and returns the end of the error's message.
std::string Trainer::save_before_aborting() {
  checkpointer_->finish(state_.step, Older::kKeep);
  world_group_.barrier();
  return concat(". The run stopped after step ", state_.step,
                spec_->checkpoints.saves() ? ", which is saved" : "");
}

void Trainer::finish() {
  abort_if_a_file_failed();
  checkpointer_->finish(state_.step, Older::kPrune);
  fallbacks_.report();
  world_group_.barrier();
  model_.world().activity().finish();
  if (has_steps_left()) {
    const bool was_asked = state_.step < spec_->last_step_of_launch();
    log_.info("stopped ", was_asked ? "on request" : "as the original did,", " after step ",
              state_.step);
  } else if (world_group_.rank() == 0) {
    job::export_last_checkpoint(*spec_, state_.step, log_);
  }
  using Ending = report::Sink::Ending;
  close_logs(has_steps_left() ? Ending::kStopped : Ending::kFinished);
}

void Trainer::close_logs(report::Sink::Ending ending) {
  folder_.close(ending, state_.step, log_);
  if (logger_) logger_->close(ending);
}

void Trainer::flush() {
  checkpointer_->wait_at_most(std::chrono::seconds(2));
  close_logs(report::Sink::Ending::kFailed);
  logger_.reset();
  folder_.release_locks();
}

}  // namespace

int train(const job::JobSpec& spec, parallel::World& world, const Process& process,
          const Log& log) {
  auto trainer = std::make_unique<Trainer>(spec, world, process, log);
  try {
    return trainer->run();
  } catch (const std::exception& error) {
    // Its destructor would wait for a background save, however slow, or for a rank that is lost.
    Trainer* const abandoned = trainer.release();
    abandoned->profiler().note_failure(error);
    if (dynamic_cast<const PeerError*>(&error) == nullptr) abandoned->flush();
    throw;
  }
}

}  // namespace meshtrain::trainer
