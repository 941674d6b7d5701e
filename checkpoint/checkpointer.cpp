#include "checkpoint/checkpointer.h"

#include "checkpoint/model_state.h"
#include "checkpoint/reader.h"
#include "device/transfer.h"

namespace meshtrain::checkpoint {

Checkpointer::Checkpointer(Options options, Contents contents, parallel::Group group, Log log)
    : options_(std::move(options)),
      retention_{.keep_latest_k = options_.keys.keep_latest_k,
                 .keep_every = options_.keys.keep_every,
                 .last_step = options_.last_step},
      contents_(std::move(contents)),
      group_(std::move(group)),
      log_(std::move(log)) {
  if (!options_.keys.saves() || options_.keys.async_mode == AsyncMode::kDisabled) return;
  // A run that cannot afford the copy fails at its start, and no save waits for page faults.
  for (const Part& part : share_of(contents_.tensors.state_dict())) {
    staging_.push_back(device::host_buffer_for(part.values));
  }
}

bool Checkpointer::clock_is_due() const {
  return since_save_.seconds() >= 60 * options_.keys.interval_minutes;
}

void Checkpointer::note_step(bool was_applied) {
  skipped_last_step_ = !was_applied;
  if (!was_applied) return;
  poll();
  if (!unproven_step_ || writing_.valid() || group_.rank() != 0) return;
  // A slow deletion must not hold this rank up while the others wait for it in a step.
  run_in_background([this, newest = *unproven_step_, held = options_.held_steps()] {
    prune(newest, /*is_proven=*/true, held);
  });
  unproven_step_.reset();
}

bool Checkpointer::will_save(int64_t step) const {
  // The weights may be why steps are skipped, and must not push a good checkpoint out.
  return options_.keys.saves() && (is_due_ || step % options_.keys.interval == 0) &&
         !skipped_last_step_;
}

void Checkpointer::save_if_due(int64_t step) {
  is_due_ = is_due_ || step % options_.keys.interval == 0;
  if (will_save(step)) {
    save(step, Older::kPrune);
    is_due_ = false;
  }
  poll();
}

void Checkpointer::finish(int64_t step, Older older) {
  save(step, skipped_last_step_ ? Older::kKeep : older);
  wait();
}

void Checkpointer::save(int64_t step, Older older) {
  std::vector<int64_t>& latest = options_.saved_steps;
  if (!options_.keys.saves() || std::ranges::count(latest, step) > 0) return;
  const std::optional<std::string> non_finite = contents_.tensors.first_non_finite_weight();
  const Stopwatch pause;
  wait();
  if (non_finite) {
    group_.barrier();  // One rank's exit ends the job, so all first finish the save before.
    throw Error("step ", step, " is not saved, because ", *non_finite,
                " is not finite. Try a lower optimizer.lr");
  }
  Snapshot snapshot{.run = contents_.record(),
                    .parts = holds_only_weights(step) ? rounded_weights()
                                                      : share_of(contents_.tensors.state_dict()),
                    .attachments = contents_.files};
  const size_t changing_parts = snapshot.parts.size();
  std::ranges::copy(contents_.constants, std::back_inserter(snapshot.parts));
  unproven_step_.reset();
  if (retention_.waits_for_proof() && older == Older::kPrune) unproven_step_ = step;
  if (step == options_.last_step || options_.keys.async_mode == AsyncMode::kDisabled) {
    write(snapshot, older, options_.held_steps());
  } else {
    for (size_t i = 0; i < changing_parts; ++i)
      snapshot.parts[i].values = staging_.at(i).copy_(snapshot.parts[i].values);
    log_.info("saving step ", step, " in the background; training paused for ",
              fixed(pause.seconds(), 3), " s");
    run_in_background([this, older, staged = std::move(snapshot), held = options_.held_steps()] {
      write(staged, older, held);
    });
  }
  since_save_ = {};
  latest.insert(latest.begin(), step);
  latest.resize(std::min<size_t>(latest.size(), 2));
}

bool Checkpointer::holds_only_weights(int64_t step) const {
  return options_.keys.last_save_model_only && step == options_.last_step;
}

std::vector<Part> Checkpointer::rounded_weights() const {
  std::vector<Part> parts = share_of(contents_.tensors.state_dict());
  std::erase_if(parts, [](const Part& part) { return !part.name.starts_with(kModelPrefix); });
  for (Part& part : parts) {
    if (!contents_.float32_weights.contains(part.name))
      part.values = part.values.to(options_.keys.export_dtype);
  }
  return parts;
}

void Checkpointer::write(const Snapshot& snapshot, Older older, const std::vector<int64_t>& held) {
  const Stopwatch writing;
  const int64_t step = snapshot.run.step;
  write_checkpoint(group_, options_.folder, snapshot, options_.check_ownership);
  options_.undamaged[step] = true;
  kept_for_good_[step] = retention_.keeps_for_good(step);
  log_.info("saved ", options_.folder.path_of(step).string(), " in ", fixed(writing.seconds(), 3),
            " s");
  if (group_.rank() == 0 && older == Older::kPrune) {
    // Weights alone cannot be resumed from, so they never replace the last checkpoint that can.
    prune(step, step == options_.last_step && !holds_only_weights(step), held);
  }
  group_.barrier();  // The ranks wait here, so a slow deletion uses up no step's timeout.
}

void Checkpointer::prune(int64_t newest, bool is_proven, const std::vector<int64_t>& held) {
  options_.check_ownership();
  SavedSteps saved{.newest_first = options_.folder.steps(),
                   .held = held,
                   .newest_is_proven = is_proven,
                   .is_undamaged = std::bind_front(&Checkpointer::is_undamaged, this),
                   .was_kept_for_good = std::bind_front(&Checkpointer::was_kept_for_good, this)};
  std::erase_if(saved.newest_first, [&](int64_t step) { return step > newest; });
  for (const int64_t step : retention_.steps_to_delete(saved)) options_.folder.remove(step, newest);
}

bool Checkpointer::was_kept_for_good(int64_t step) {
  if (kept_for_good_.contains(step)) return kept_for_good_.at(step);
  try {
    const Reader reader = options_.folder.open(step);
    const Retention theirs = options_.retention_of(reader.manifest().run, reader.folder());
    return kept_for_good_[step] = theirs.keeps_for_good(step);
  } catch (const Damaged&) {
    return kept_for_good_[step] = false;
  } catch (const Error&) {
    return true;  // A checkpoint that cannot be read stays until it can.
  }
}

bool Checkpointer::is_undamaged(int64_t step) {
  // Training waits for this check, so a large checkpoint's tensors are not read.
  constexpr int64_t kMostBytesToRead = int64_t{1} << 30;
  if (options_.undamaged.contains(step)) return options_.undamaged.at(step);
  bool undamaged = false;
  try {
    Reader reader = options_.folder.open(step);
    reader.verify_files();
    undamaged = reader.manifest().bytes() > kMostBytesToRead || reader.verify().empty();
  } catch (const InputError&) {
    undamaged = false;
  } catch (const Error&) {
    return false;  // A checkpoint that cannot be read neither counts nor goes, and is tried again.
  }
  if (!undamaged) {
    log_.warn(options_.folder.path_of(step).string(),
              " is damaged, and does not count for checkpoint.keep_latest_k");
  }
  return options_.undamaged[step] = undamaged;
}

void Checkpointer::run_in_background(std::function<void()> work) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
  writing_ = task->get_future();
  background_.run([task] { (*task)(); });
}

void Checkpointer::poll() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    wait();
}

void Checkpointer::wait() {
  if (writing_.valid()) writing_.get();
}

void Checkpointer::wait_at_most(std::chrono::seconds patience) const {
  if (writing_.valid()) writing_.wait_for(patience);
}

}  // namespace meshtrain::checkpoint
