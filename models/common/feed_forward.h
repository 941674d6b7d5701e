#pragma once

#include <memory>

#include "models/sizes.h"
#include "nn/tape.h"

namespace meshtrain::models::common {

/// The initial values of most weights of a block.
inline nn::Init block_init(double std = 0.02) { return nn::Init::truncated_normal(std, 2); }

/// The second half of a block.
class FeedForward {
 public:
  FeedForward() = default;
  FeedForward(const FeedForward&) = delete;
  FeedForward& operator=(const FeedForward&) = delete;
  virtual ~FeedForward() = default;

  /// Adds its result to `residual`.
  virtual at::Tensor forward(nn::Tape& tape, const at::Tensor& x, const at::Tensor& residual) = 0;
};

/// One SwiGLU named `feed_forward`, or in a sparse layer a mixture of them named `moe`.
std::unique_ptr<FeedForward> make_feed_forward(nn::Module& block, const ModelSizes& sizes,
                                               int64_t layer, nn::Init output_init);

}  // namespace meshtrain::models::common
