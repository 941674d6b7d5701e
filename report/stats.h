#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "parallel/comm/group.h"
#include "report/sink.h"

namespace meshtrain::report {

/// How the ranks' values of a statistic become one.
enum class Reduction : uint8_t {
  kMax,
  kPerTarget,  ///< Their sum is divided by the step's targets.
  kRatio,      ///< Their sum is divided by that of `Stat::count`. There is no value if that is 0.
};

/// How a statistic appears in the metrics.
enum class Format : uint8_t {
  kHidden,
  kReal,
  kCount,  ///< It is a whole number, and is left out if it is 0.
};

/// A rank's part of a statistic. A tensor is a float64 scalar on the rank's device.
using LocalValue = std::variant<double, at::Tensor>;

/// One named value of a step.
struct Stat {
  std::string name;
  Reduction reduction = Reduction::kMax;
  std::optional<LocalValue> local;  ///< It is unset if every rank knows `value` already.
  LocalValue count;
  Format format = Format::kReal;
  std::optional<int> decimals;  ///< If this is set, the step's line in the log shows the value.

  // `Stats::reduce` fills these in.
  std::optional<double> value;
};

/// What a step has measured. Any module may add statistics, and all ranks add the same ones in the
/// same order. After `reduce`, every rank has the same Stats.
class Stats {
 public:
  /// A rank's parts of the sums that every step has.
  struct Totals {
    at::Tensor cross_entropy;
    at::Tensor gradient_squares;
    double targets = 0;
  };

  void add(Stat stat) { stats_.push_back(std::move(stat)); }
  /// Reduces everything in one all-gather. The host waits for a GPU here, and in a dense model
  /// nowhere else in a step.
  void reduce(const Totals& local, const parallel::Group& world_group);

  /// Returns null if there is no such statistic.
  [[nodiscard]] Stat* find(const std::string& name);
  /// Returns nothing if there is no such statistic, or if it has no value in this step.
  [[nodiscard]] std::optional<double> value(const std::string& name) const;
  [[nodiscard]] const std::vector<Stat>& all() const { return stats_; }
  [[nodiscard]] bool is_finite() const;
  /// Returns what turns a sum into a mean. A step whose targets are all masked has a loss of 0.
  [[nodiscard]] double divisor() const;

  double loss = 0;  ///< The mean cross-entropy of the targets.
  double grad_norm = 0;
  int64_t targets = 0;  ///< Masked targets do not count.
  int64_t tokens = 0;   ///< Masked targets count here.
  /// Each of these is logged only for the first applied step that has its key.
  std::map<std::string, std::string> warnings;

 private:
  std::vector<Stat> stats_;
};

/// Sums each value over the ranks, in one all-gather. The first value is a tensor.
std::vector<double> sum_over_ranks(const std::vector<LocalValue>& values,
                                   const parallel::Group& world_group);

/// Copies a float64 vector to the host.
std::vector<double> to_vector(const at::Tensor& values);

}  // namespace meshtrain::report
