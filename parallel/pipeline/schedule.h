#pragma once

#include <compare>
#include <cstdint>
#include <ostream>
#include <vector>

namespace meshtrain::parallel {

enum class ScheduleKind : uint8_t { kGPipe, k1F1B, kInterleaved1F1B, kZeroBubbleV };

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
  /// Of a transfer: the receive for a send, and the send for a receive.
  [[nodiscard]] Action counterpart() const;
  auto operator<=>(const Action&) const = default;

  Kind kind;
  int stage;
  int micro_batch;
};

/// As in "forward 3 of stage 1".
std::ostream& operator<<(std::ostream& out, const Action& action);

/// What each pipeline rank does, in order, for one pass over `micro_batches`.
struct Schedule {
  [[nodiscard]] int stages() const { return static_cast<int>(rank_of_stage.size()); }

  int micro_batches;
  std::vector<int> rank_of_stage;
  std::vector<std::vector<Action>> actions;
  /// What each rank runs beforehand on a GPU, with no transfers: each kind of its work once. CUDA
  /// loads a kernel at its first launch, and that can wait for all running kernels, a posted
  /// receive among them, whose sender may in turn be waiting for this rank.
  std::vector<std::vector<Action>> warm_up;
};

/// GPipe and 1F1B take one stage per rank, the zero-bubble schedule two, the interleaved any
/// number.
Schedule make_schedule(ScheduleKind kind, int ranks, int stages_per_rank, int micro_batches);

/// Forward only, on the same stages, for any number of micro-batches.
Schedule forward_schedule(const Schedule& training, int micro_batches);

}  // namespace meshtrain::parallel
