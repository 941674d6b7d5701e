#pragma once

#include <c10/core/thread_pool.h>

#include <future>
#include <map>
#include <set>
#include <vector>

#include "checkpoint/keys.h"
#include "checkpoint/retention.h"
#include "checkpoint/writer.h"
#include "diagnostics/log.h"
#include "diagnostics/stopwatch.h"

namespace meshtrain::checkpoint {

/// A rank's tensors, which a Checkpointer asks for at each save.
struct TensorSource {
  /// Returns the weights under `kModelPrefix`, and the optimizer's state under other names.
  std::function<parallel::StateDict()> state_dict;
  /// Returns the same name on all ranks, if a weight is not finite. Such weights are never saved.
  std::function<std::optional<std::string>()> first_non_finite_weight;
};

/// Decides when a run saves, writes its checkpoints in the foreground or the background, and
/// deletes the old ones. All ranks make the same calls. It writes nothing if the keys forbid that.
class Checkpointer {
 public:
  /// The parts that each checkpoint holds.
  struct Contents {
    TensorSource tensors;
    std::set<std::string> float32_weights;  ///< These are not rounded to `export_dtype`.
    std::function<RunRecord()> record;
    std::map<std::string, std::string> files;
    std::vector<Part> constants;  ///< This rank's share of the tensors that never change.
  };

  /// The run that the checkpoints belong to.
  struct Options {
    CheckpointKeys keys;
    CheckpointFolder folder;
    int64_t last_step = 0;
    /// The steps of the checkpoints that lead up to where the run starts, newest first.
    std::vector<int64_t> saved_steps;
    /// Whether a checkpoint is undamaged, for those that the run has tried to load.
    std::map<int64_t, bool> undamaged;
    std::function<std::vector<int64_t>()> held_steps;
    /// Returns the rule of the launch that saved a checkpoint, from the config that it recorded.
    std::function<Retention(const RunRecord&, const io::Path&)> retention_of;
    /// Throws if another run has taken the folder over. Rank 0 calls it before each change.
    std::function<void()> check_ownership;
  };

  /// What becomes of the checkpoints before a new one.
  enum class Older : uint8_t { kPrune, kKeep };

  /// Nothing else may use `group`, since a background thread does.
  Checkpointer(Options options, Contents contents, parallel::Group group, Log log);

  /// Whether `interval_minutes` have passed on this rank's clock. The ranks' clocks differ, so the
  /// ranks agree on the answer, and then all call `request_save`.
  [[nodiscard]] bool clock_is_due() const;
  void request_save() { is_due_ = true; }
  /// Takes the verdict on a step that was run, after any checkpoint has been held for its spike.
  void note_step(bool was_applied);
  /// Whether `save_if_due` would save this step. All ranks get the same answer.
  [[nodiscard]] bool will_save(int64_t step) const;
  /// Saves at the interval or on request, and throws if a background save has failed by now.
  void save_if_due(int64_t step);
  /// Saves the step that a run stops after, unless it is saved, and waits for this rank's writing.
  void finish(int64_t step, Older older);

  /// Waits for this rank's background save, and throws if that has failed.
  void wait();
  void wait_at_most(std::chrono::seconds patience) const;
  /// Returns the steps of the latest few checkpoints, newest first.
  [[nodiscard]] const std::vector<int64_t>& latest_steps() const { return options_.saved_steps; }

 private:
  void save(int64_t step, Older older);
  [[nodiscard]] bool holds_only_weights(int64_t step) const;
  [[nodiscard]] std::vector<Part> rounded_weights() const;
  void write(const Snapshot& snapshot, Older older, const std::vector<int64_t>& held);
  void run_in_background(std::function<void()> work);
  void poll();
  void prune(int64_t newest, bool is_proven, const std::vector<int64_t>& held);
  [[nodiscard]] bool is_undamaged(int64_t step);
  [[nodiscard]] bool was_kept_for_good(int64_t step);

  Options options_;
  Retention retention_;
  Contents contents_;
  parallel::Group group_;
  Log log_;

  Stopwatch since_save_;
  bool is_due_ = false;
  bool skipped_last_step_ = false;
  std::optional<int64_t> unproven_step_;  ///< The checkpoint whose proof lets an older one go.
  std::map<int64_t, bool> kept_for_good_;

  std::vector<at::Tensor> staging_;
  std::future<void> writing_;
  /// One thread serves all saves, since c10d keeps some memory for each thread that has ever called
  /// it. It is the last member, so that it ends before the others go.
  c10::ThreadPool background_{1};
};

}  // namespace meshtrain::checkpoint
