#pragma once

#include <deque>
#include <set>

#include "checkpoint/checkpointer.h"
#include "diagnostics/log.h"
#include "job/run_keys.h"
#include "job/run_state.h"
#include "report/costs.h"
#include "trainer/parallel_model.h"

namespace meshtrain::trainer {

/// What becomes of a step.
struct Verdict {
  bool apply = true;
  bool is_spike = false;  ///< Whether a spike begins with the step.
};

/// Decides which steps are applied, and warns of a run that goes on but wastes its time. All ranks
/// make the same calls with the same Stats, so they decide alike.
class HealthMonitor {
 public:
  /// The monitor keeps `state.recent` and `state.held` up to date. All three references must
  /// outlive it.
  HealthMonitor(job::HealthKeys keys, const ParallelModel& model, job::RunState& state,
                const checkpoint::Checkpointer& checkpointer, Log log);

  /// Warns of a step that must be skipped, or of a spike, for which it holds the checkpoint from
  /// before. `overflow` says where a step that is not finite went wrong, if that is known.
  Verdict judge(int64_t step, const report::Stats& stats, const std::string& overflow = "");

  // These two read the gradients, so they come before the next step.

  /// Warns once of each sign that the run does not learn. Call it for each step that is applied.
  void look_for_symptoms(const report::Stats& stats);
  /// Says why the run must stop, if too many steps in a row were skipped.
  [[nodiscard]] std::optional<std::string> reason_to_stop() const;

  /// Warns once of a rank that the others keep waiting for. Rank 0 alone calls it, for each line.
  void look_for_slow_rank(const report::Costs& costs);

 private:
  [[nodiscard]] std::optional<std::string> flaw_in(const report::Stats& stats) const;
  [[nodiscard]] std::string hold_before_spike(int64_t step, double loss);
  template <class... Parts>
  void warn_once(const std::string& topic, const Parts&... message) {
    if (warned_of_.insert(topic).second) log_.warn(message...);
  }
  void look_for_zero_gradients();
  void look_for_flat_loss();
  void look_for_collapsed_routing(double load);

  job::HealthKeys keys_;
  const ParallelModel* model_;
  job::RunState* state_;
  const checkpoint::Checkpointer* checkpointer_;
  Log log_;
  std::set<std::string> warned_of_;

  int64_t skipped_in_a_row_ = 0;
  std::string last_flaw_;
  std::string last_overflow_;

  int64_t applied_steps_ = 0;
  int64_t next_gradient_look_ = 2;
  std::vector<std::string> zero_gradients_;  ///< The parameters that had one at the last look.
  double load_limit_ = 0;                    ///< The load of an expert that takes every token.
  int64_t collapsed_in_a_row_ = 0;
  /// A line of metrics, and the rank that stood out in it, or -1.
  struct Straggler {
    int64_t steps;
    int rank;
  };
  std::deque<Straggler> stragglers_;
};

}  // namespace meshtrain::trainer
