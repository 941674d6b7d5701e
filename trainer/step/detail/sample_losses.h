#pragma once

#include <map>
#include <string>
#include <vector>

#include "parallel/comm/group.h"
#include "trainer/step/batches.h"

namespace meshtrain::trainer {

/// The losses of the bitwise mode. Each sample's are summed by one rank, token by token, and all
/// ranks then add the samples' in their order.
class SampleLosses {
 public:
  /// Only one of the ranks that have the same losses `counts` them. `own_sources` is empty, or has
  /// the source of each of the rank's samples.
  SampleLosses(const Batches& batches, bool counts, std::vector<int64_t> own_sources = {});

  /// Makes the head write each token's losses.
  void prepare(std::vector<nn::MicroBatch>& pass) const;
  /// Call it for each pass in turn, after it has run.
  void add(const std::vector<nn::MicroBatch>& pass);
  void all_reduce(const parallel::Group& everyone);

  // After `all_reduce`.

  [[nodiscard]] double cross_entropy() const;
  [[nodiscard]] double z_loss() const;
  /// The mean cross-entropy of each source that has a target.
  [[nodiscard]] std::map<std::string, double> means(const std::vector<std::string>& sources) const;

 private:
  struct Sample {
    double cross_entropy = 0;
    double z_loss = 0;
    double targets = 0;
    double source = 0;
  };

  std::vector<Sample> samples_;  ///< zero where another rank counts them
  std::vector<int64_t> own_;
  std::vector<int64_t> own_sources_;
  size_t added_ = 0;
};

}  // namespace meshtrain::trainer
