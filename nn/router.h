#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "nn/linear.h"
#include "nn/loss_term.h"

namespace meshtrain::nn {

/// How a token's experts are chosen and weighted.
struct RoutingRule {
  enum class Score : uint8_t { kSoftmax, kSigmoid };

  int64_t experts;
  int64_t top_k;
  Score score = Score::kSoftmax;
  bool normalizes = true;  ///< the chosen scores, to a sum of 1
  double scale = 1;        ///< multiplies the weights after that
  /// Group-limited routing (DeepSeek-AI 2024): a token chooses within its `chosen_groups` best
  /// groups of experts. A group counts as the sum of its two best scores.
  int64_t groups = 1;
  int64_t chosen_groups = 1;
};

/// Each token's experts, as [tokens, top_k].
struct Routing {
  at::Tensor choices;  ///< int64
  at::Tensor weights;  ///< float32
};

/// Token-choice top-k routing, computed in float32, with the sequence-wise balance loss.
class Router final : public Module {
 public:
  /// Adds a tensor up, in place, over some ranks.
  using AllReduce = std::function<void(const at::Tensor&)>;

  /// `bias` is added to the scores for choosing only. It gets each expert's count of tokens as its
  /// statistics.
  Router(Module& parent, std::string_view name, int64_t dim, RoutingRule rule, Init init,
         const Buffer& bias);

  /// Gives the logits a learned bias. Call it before the plan is applied.
  void add_logit_bias();

  Routing forward(Tape& tape, const at::Tensor& x);

  [[nodiscard]] const RoutingRule& rule() const { return rule_; }
  /// Training minimises the sum over a model's `routers`, and the metrics show their mean.
  void set_balance_loss(double weight, int64_t routers);
  /// The balance loss needs the counts of whole samples. Call this for each axis that splits them.
  void add_sample_split(AllReduce sum) { sample_splits_.push_back(std::move(sum)); }
  /// Under sequence parallelism, which of the equal parts of a micro-batch's tokens this rank has.
  void set_token_part(int64_t part) { token_part_ = part; }

 private:
  struct Decision {
    at::Tensor choices;
    at::Tensor shares;  ///< [samples, experts]: of the sample's choices; in training only
  };

  [[nodiscard]] at::Tensor choose(const at::Tensor& scores) const;
  [[nodiscard]] Decision decide(const Tape& tape, const at::Tensor& scores) const;
  [[nodiscard]] at::Tensor sample_of_each_token(const Tape& tape, int64_t tokens) const;
  void add_balance_loss(Tape& tape, const at::Tensor& scores, const at::Tensor& shares) const;

  RoutingRule rule_;
  const Buffer* bias_;
  Linear gate_;
  LossTerm balance_loss_;
  int64_t routers_ = 1;
  std::vector<AllReduce> sample_splits_;
  int64_t token_part_ = 0;
};

}  // namespace meshtrain::nn
