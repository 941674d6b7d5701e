#pragma once

#include <compare>
#include <cstdint>
#include <ostream>
#include <vector>

namespace meshtrain::parallel {

/// GPipe (Huang et al. 2019), 1F1B and interleaved 1F1B (Narayanan et al. 2021), and the V-shaped
/// zero-bubble schedule (Qi et al. 2024).
enum class ScheduleKind : uint8_t { kGPipe, k1F1B, kInterleaved1F1B, kZeroBubbleV };

/// One instruction of a schedule: a computation or a transfer, for one stage and micro-batch.
struct Action {
  enum class Kind : uint8_t {
    kForward,
    kBackward,  ///< the next two in one
    kBackwardInputs,
    kBackwardWeights,
    // Transfers only start here. The action that needs one waits for it.
    kSendActivation,
    kReceiveActivation,
    kSendGradient,
    kReceiveGradient,
  };

  [[nodiscard]] bool computes() const { return kind <= Kind::kBackwardWeights; }
  [[nodiscard]] bool sends() const {
    return kind == Kind::kSendActivation || kind == Kind::kSendGradient;
  }
  [[nodiscard]] bool moves_gradient() const { return kind >= Kind::kSendGradient; }
  /// Returns the matching receive of a send, or the matching send of a receive.
  [[nodiscard]] Action counterpart() const;
  auto operator<=>(const Action&) const = default;

  Kind kind;
  int stage;
  int micro_batch;
};

/// As in "forward 3 of stage 1".
std::ostream& operator<<(std::ostream& out, const Action& action);

/// Each pipeline rank's actions, in order, for one gradient-accumulation step of `micro_batches`.
struct Schedule {
  [[nodiscard]] int stages() const { return static_cast<int>(rank_of_stage.size()); }

  int micro_batches;
  std::vector<int> rank_of_stage;
  std::vector<std::vector<Action>> actions;
  /// What each rank runs beforehand on a GPU, without transfers, to load its kernels. CUDA loads a
  /// kernel lazily and may then wait for all running kernels, including a posted receive whose
  /// sender waits for this rank: a deadlock.
  std::vector<std::vector<Action>> warm_up;
};

/// GPipe and 1F1B take one stage per rank, the zero-bubble schedule two, the interleaved any
/// number.
Schedule make_schedule(ScheduleKind kind, int ranks, int stages_per_rank, int micro_batches);

/// Forward only, on the same stages, for any number of micro-batches.
Schedule forward_schedule(const Schedule& training, int micro_batches);

}  // namespace meshtrain::parallel
