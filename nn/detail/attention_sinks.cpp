#include "nn/detail/attention_sinks.h"

namespace meshtrain::nn {
namespace {

/// Returns the logits as float32 [heads, 1], against a log-sum-exp of [batch, heads, queries].
at::Tensor sink_logits(const Parameter& sinks) { return sinks.value().to(at::kFloat).unsqueeze(1); }

}  // namespace

kernels::AttentionOutput with_sinks(const kernels::AttentionOutput& output,
                                    const Parameter* sinks) {
  if (sinks == nullptr) return output;
  const at::Tensor logits = sink_logits(*sinks);
  const at::Tensor share_of_keys = output.log_sum_exp.sub(logits).sigmoid_();
  return {.out = output.out.mul_(share_of_keys.transpose(1, 2).unsqueeze(3)),
          .log_sum_exp = output.log_sum_exp.logaddexp(logits)};
}

void queue_sink_gradient(Tape& tape, Parameter* sinks, const kernels::AttentionOutput& output,
                         const at::Tensor& grad_out) {
  if (sinks == nullptr || sinks->is_frozen()) return;
  const at::Tensor share_of_sink = sink_logits(*sinks).sub(output.log_sum_exp).exp_();
  const at::Tensor along_output =
      grad_out.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).mul_(output.out).sum(3);
  const at::Tensor terms = along_output.mul_(share_of_sink.transpose(1, 2)).mul_(-1);
  tape.queue_weight_gradient(sinks->sum_rows({.values = terms.flatten(0, 1)}, {}));
}

}  // namespace meshtrain::nn
