#pragma once

#include <cstdint>

#include "kernels/declare.h"

// Vocabulary-parallel cross-entropy (Shoeybi et al. 2019), in two steps so that ranks can combine
// their log-sum-exps and target logits in between. `logits` [rows, width] covers the token ids from
// `first_id` on, and `targets` (int64 [rows]) may lie outside that shard.
namespace meshtrain::kernels {

/// Replaces `logits` by `cap * tanh(logits / cap)` (Gemma Team 2024).
MESHTRAIN_KERNEL(void, soft_cap, const at::Tensor& logits, double cap);

/// float32 [rows, 2]: each row's log-sum-exp, and its target's logit, or 0 if that lies elsewhere.
MESHTRAIN_KERNEL(at::Tensor, cross_entropy_statistics, const at::Tensor& logits,
                 const at::Tensor& targets, int64_t first_id);

/// Replaces `logits` by the gradient of the summed loss, given the whole rows' log-sum-exp. The
/// loss includes `z_loss` times its square, in the rows where it is not infinite. A `cap` above 0
/// says that `soft_cap` has made the logits, and the gradient is then that of its input.
MESHTRAIN_KERNEL(void, cross_entropy_gradient, const at::Tensor& logits, const at::Tensor& targets,
                 int64_t first_id, const at::Tensor& log_sum_exp, double z_loss = 0,
                 double cap = 0);

}  // namespace meshtrain::kernels
