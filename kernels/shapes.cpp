// For meta tensors: each kernel allocates its results, and computes nothing.

#include "kernels/all.h"
#include "kernels/operands.h"

namespace meshtrain::kernels::shapes {

RmsNormOutput rms_norm_forward(const at::Tensor& x, const at::Tensor& branch,
                               const at::Tensor& /*weight*/, double /*eps*/, double /*offset*/) {
  return {.sum = branch.defined() ? x.new_empty(x.sizes()) : x,
          .normed = x.new_empty(x.sizes()),
          .inverse_rms = x.new_empty({x.size(0)}, at::kFloat)};
}

RmsNormGradients rms_norm_backward(const at::Tensor& /*grad_normed*/,
                                   const at::Tensor& /*grad_sum*/, const at::Tensor& sum,
                                   const at::Tensor& /*inverse_rms*/, const at::Tensor& weight,
                                   double /*offset*/) {
  return {.sum = sum.new_empty(sum.sizes()), .weight = sum.new_empty(weight.sizes(), at::kFloat)};
}

at::Tensor gated_forward(const GatedRows& inputs, Activation /*activation*/) {
  return inputs.gate.new_empty(inputs.gate.sizes());
}

void gated_backward(const GatedRows& /*gradients*/, const at::Tensor& /*grad*/,
                    const GatedRows& /*inputs*/, Activation /*activation*/) {}

std::vector<at::Tensor> grouped_matmul(const GatheredRows& rows,
                                       const std::vector<at::Tensor>& stacks,
                                       const RowGroups& groups) {
  std::vector<at::Tensor> results;
  results.reserve(stacks.size());
  for (const at::Tensor& stack : stacks)
    results.push_back(rows.matrix.new_empty({groups.rows(), stack.size(2)}));
  return results;
}

at::Tensor grouped_matmul_sum(const std::vector<at::Tensor>& inputs,
                              const std::vector<at::Tensor>& stacks, const RowGroups& groups) {
  return inputs.at(0).new_empty({groups.rows(), stacks.at(0).size(2)});
}

at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& /*base*/) {
  return rows.new_empty({slots.size(0), rows.size(1)});
}

AttentionOutput attention_forward(const Qkv& inputs, const AttentionMask& /*mask*/,
                                  HeadGroups /*groups*/) {
  const at::Tensor& q = inputs.q;
  return {.out = q.new_empty(q.sizes()),
          .log_sum_exp = q.new_empty({q.size(0), q.size(2), q.size(1)}, at::kFloat)};
}

at::Tensor causal_conv_forward(const ConvInputs& inputs) {
  return inputs.x.new_empty(inputs.x.sizes());
}

ConvGradients causal_conv_backward(const at::Tensor& /*grad_x*/, const at::Tensor& /*grad*/,
                                   const ConvInputs& inputs) {
  return {.tail = inputs.tail.new_empty(inputs.tail.sizes()),
          .taps = inputs.taps.new_empty(inputs.taps.sizes())};
}

at::Tensor delta_rule_forward(const at::Tensor& /*out*/, const at::Tensor& state,
                              const DeltaTokens& inputs, bool keeps_states) {
  if (!keeps_states) return {};
  std::vector<int64_t> shape = state.sizes().vec();
  shape.insert(shape.begin(), ceil_div(inputs.length(), kDeltaChunk));
  return state.new_empty(shape);
}

void delta_rule_backward(const DeltaTokens&, const at::Tensor&, const at::Tensor&,
                         const DeltaTokens&, const at::Tensor&) {}

at::Tensor gated_norm_forward(const GatedNormInputs& inputs) {
  return inputs.x.new_empty(inputs.x.sizes());
}

GatedNormGradients gated_norm_backward(const at::Tensor& /*grad_gate*/, const at::Tensor& grad,
                                       const GatedNormInputs& inputs) {
  return {.x = grad.new_empty(grad.sizes()),
          .weight = grad.new_empty(inputs.weight.sizes(), at::kFloat)};
}

at::Tensor cross_entropy_statistics(const at::Tensor& logits, const at::Tensor& /*targets*/,
                                    int64_t /*first_id*/) {
  return logits.new_empty({logits.size(0), 2}, at::kFloat);
}

at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) {
  return tensors.at(0).new_empty({}, at::kDouble);
}

void matmul(const at::Tensor&, const at::Tensor&, const at::Tensor&, Write) {}
void grouped_weight_gradients(const std::vector<StackGradient>&, const GatheredRows&,
                              const RowGroups&) {}
void rope(const at::Tensor&, const at::Tensor&, const at::Tensor&, Rotation) {}
void attention_backward(const Qkv&, const at::Tensor&, const Qkv&, const AttentionOutput&,
                        const AttentionMask&, HeadGroups) {}
void soft_cap(const at::Tensor&, double) {}
void cross_entropy_gradient(const at::Tensor&, const at::Tensor&, int64_t, const at::Tensor&,
                            double, double) {}
void adamw(const std::vector<AdamWTensors>&, const AdamWStep&) {}
void fill_normal(const at::Tensor&, const NormalWindow&) {}
void copy_matrices(const std::vector<MatrixCopy>&) {}

}  // namespace meshtrain::kernels::shapes
