#pragma once

#include "kernels/attention.h"
#include "nn/tape.h"

// An attention sink is a learned logit of each head that joins every softmax, and has no value
// (OpenAI 2025). It is folded in from the log-sum-exp, so no attention kernel knows of it.
namespace meshtrain::nn {

/// Returns attention's output with the sinks among its keys, and changes `output` in doing so.
/// Given that result, attention's own backward is exact. `sinks` may be null.
kernels::AttentionOutput with_sinks(const kernels::AttentionOutput& output, const Parameter* sinks);

/// Call it in backward, with what `with_sinks` returned. `sinks` may be null or frozen.
void queue_sink_gradient(Tape& tape, Parameter* sinks, const kernels::AttentionOutput& output,
                         const at::Tensor& grad_out);

}  // namespace meshtrain::nn
