#pragma once

#include <optional>

#include "models/sizes.h"
#include "models/with_biases.h"
#include "nn/gated_activation.h"
#include "nn/mixture_of_experts.h"
#include "parallel/tensor/plan.h"

// The second half of a decoder's block.
namespace meshtrain::models::common {

/// Returns the initial values of most weights of a block.
inline nn::Init block_init(double std = 0.02) { return nn::Init::truncated_normal(std, 2); }

/// Three projections around a gated activation (Shazeer 2020).
class GatedMlp final : public WithBiases {
 public:
  GatedMlp(nn::Module& parent, std::string_view name, const ModelSizes& sizes, int64_t hidden,
           nn::Init output_init);

  /// Adds `residual` if it is defined.
  at::Tensor forward(nn::Tape& tape, const at::Tensor& x, const at::Tensor& residual = {});

 private:
  nn::Linear w1_;
  nn::Linear w3_;
  nn::Linear w2_;
  nn::Activation activation_;
};

/// One GatedMlp named `feed_forward`, or in a sparse layer a mixture of them named `moe`. Its
/// shared experts take every token, as one wider GatedMlp (Dai et al. 2024).
class FeedForward {
 public:
  FeedForward(nn::Module& block, ModelSizes sizes, int64_t layer, nn::Init output_init);

  /// Adds `residual` if it is defined.
  at::Tensor forward(nn::Tape& tape, const at::Tensor& x, const at::Tensor& residual = {});
  [[nodiscard]] nn::Support support() const;

 private:
  /// Returns `residual` plus all but the routed experts.
  at::Tensor dense_part(nn::Tape& tape, const at::Tensor& x, const at::Tensor& residual);

  std::optional<nn::MixtureOfExperts> routed_;
  std::optional<GatedMlp> dense_;
  std::optional<nn::Linear> shared_gate_;
};

/// Returns the plan of every layer's FeedForward.
parallel::Plan feed_forward_plan(const ModelSizes& sizes);

}  // namespace meshtrain::models::common
