#pragma once

#include <functional>
#include <optional>

#include "nn/tape.h"
#include "nn/tile.h"

namespace meshtrain::nn {

/// What a norm multiplies by. Weight decay pulls a gain of `1 + weight` to 1, and not to 0.
enum class NormGain : uint8_t { kWeight, kOnePlusWeight };

/// Root-mean-square normalisation with a learned gain (Zhang and Sennrich 2019).
class RMSNorm final : public Module {
 public:
  struct Result {
    at::Tensor sum;
    at::Tensor normed;
  };

  /// For a norm of features that tensor parallelism splits. Every rank holds the full weight.
  struct FeatureSplit {
    Range held;  ///< the features that this rank has
    /// How many of its first features an earlier rank has too, and adds to the sum of squares.
    int64_t repeated = 0;
    std::function<void(const at::Tensor&)> all_reduce;
  };

  RMSNorm(Module& parent, std::string_view name, int64_t width, double eps,
          NormGain gain = NormGain::kWeight);

  /// Normalises each run of `width` values, so rows of several heads are normalised head by head.
  at::Tensor forward(Tape& tape, const at::Tensor& x);
  /// Adds a branch to the residual stream and normalises the sum, in one pass.
  Result add_and_forward(Tape& tape, const at::Tensor& stream, const at::Tensor& branch);

  /// Makes `forward` take only this rank's features of each token.
  void set_feature_split(FeatureSplit split) { split_ = std::move(split); }

 private:
  LeafResult run(Tape& tape, const Tensors& inputs);
  LeafResult run_split(Tape& tape, const at::Tensor& x, const FeatureSplit& split);

  Parameter* weight_;
  double eps_;
  double offset_;
  std::optional<FeatureSplit> split_;
};

}  // namespace meshtrain::nn
