#pragma once

#include <functional>

#include "report/costs.h"
#include "trainer/optimizer.h"

namespace meshtrain::trainer {

/// Turns the ranks' ledgers into the Costs of the steps between two lines of metrics. All ranks
/// make the same calls.
///
/// Rank 0's clock defines those steps' time. The ranks meet whenever it starts or stops, so it
/// starts before any other's and stops after them all. What another rank's time then lacks is its
/// wait for the slowest, and a delay of any rank falls between the timestamps that enclose it.
class Accountant {
 public:
  /// The model must outlive it.
  Accountant(const ParallelModel& model, const Optimizer& optimizer);

  /// Call it once, before the first step.
  void start() const;
  /// Runs `work`, which is a validation or a save, outside the time of the steps.
  void leave_out(const std::function<void()>& work) const;
  /// Ends a step that gets no line.
  void end_step(int64_t tokens);
  /// Ends a step that gets a line. Rank 0 gets the costs of all steps since the line before.
  [[nodiscard]] std::optional<report::Costs> end_logged_step(int64_t tokens);

 private:
  void begin_meeting() const;
  void end_meeting() const;
  void count_step(int64_t tokens, double ended);
  void find_bubble() const;
  [[nodiscard]] report::Memory peak_memory() const;

  const ParallelModel* model_;
  parallel::Ledger ledger_;
  parallel::Group group_;
  std::vector<std::string> hosts_;  ///< Only rank 0 has them.
  report::Memory state_memory_;     ///< It has the kinds whose size never changes.
  int64_t steps_of_launch_ = 0;
  report::Costs costs_;
};

}  // namespace meshtrain::trainer
