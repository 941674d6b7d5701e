#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/stream.h"

namespace meshtrain::parallel {

/// What a rank spends its time on. The axes have the order of `kAxes`.
enum class Part : uint8_t {
  kCompute,
  kOptimizer,
  kData,
  kPp,
  kDdp,
  kFsdp,
  kCp,
  kTp,
  kEp,
  kBubble,  ///< idle until another pipeline stage has done its work
  kSync,    ///< waiting for slower ranks in a step's totals, or before a line of metrics
  kOther,
};
constexpr size_t kPartCount = static_cast<size_t>(Part::kOther) + 1;
const char* name_of(Part part);

/// A stretch of one rank's time, in seconds by part.
struct Times {
  double& operator[](Part part) { return seconds.at(static_cast<size_t>(part)); }
  double operator[](Part part) const { return seconds.at(static_cast<size_t>(part)); }
  [[nodiscard]] double total() const;
  /// The slowest rank is the one that has most of this, since the others wait for it.
  [[nodiscard]] double busy() const { return total() - waited; }

  std::array<double, kPartCount> seconds{};
  double waited = 0;  ///< How much of all that was spent waiting for other ranks.
};

/// Accounts for every moment of a rank's time, once. The host's clock divides the time among the
/// parts that are entered. A charge then moves a stretch from the entered part to another, and is
/// timed on the compute stream, so on a GPU it counts only the time that no kernel overlaps.
/// Copies share the record, and must all be used from one thread.
class Ledger {
  struct State;
  struct Channel;

 public:
  using Work = c10::function_ref<void()>;

  /// Where a group charges its operations. A default-constructed one charges nothing.
  class Account {
   public:
    /// Identifies a transfer between pipeline stages.
    using Ticket = std::optional<size_t>;

    /// Runs `work`, which starts an operation.
    [[nodiscard]] Ticket start(Work work) const;
    /// Runs `work`, which waits for the operation that has the ticket.
    void wait(Ticket ticket, Work work) const;

   private:
    friend class Ledger;

    std::shared_ptr<State> state_;
    Part part_ = Part::kSync;
    Channel* channel_ = nullptr;
  };

  /// When one end of a channel between two pipeline ranks started each of its transfers.
  struct Starts {
    int peer;  ///< the rank at the other end
    std::vector<double> seconds;
  };

  /// A new ledger is stopped, and records nothing.
  explicit Ledger(const device::Streams& streams = device::Streams::of(at::kCPU));

  /// Opens the account of the group `name`, which begins with its purpose. In a group of two,
  /// `peer` is the other rank.
  [[nodiscard]] Account account(const std::string& name, std::optional<int> peer) const;

  /// The time from now on goes to `part`. Call it only while the compute stream is idle.
  void enter(Part part) const;
  /// The time until the next `enter` goes nowhere.
  void stop() const;
  /// Runs `work`, and charges its time to `part`.
  void charge(Part part, Work work) const;
  /// Books the charges so far, if the compute stream has passed them all, and never waits for it.
  /// Call it after a step's totals, whose arrival is the moment by which the ranks compare clocks.
  void settle() const;
  /// Moves from `kPp` to `kBubble` the waits that went by before the other end had started the
  /// transfer. `swap` replaces each list with the peer's, which has the same length and place.
  void find_bubble(const std::function<void(std::vector<Starts>&)>& swap) const;

  /// Returns the seconds that have been accounted for since the last `take`.
  [[nodiscard]] double seconds() const;
  /// Returns the times since the last call, and starts again from zero.
  [[nodiscard]] Times take() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace meshtrain::parallel
