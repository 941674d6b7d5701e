// What all variants of Gated DeltaNet's kernels share: the gates, and the checks of arguments.

#include <ATen/ops/softplus.h>

#include "kernels/causal_conv.h"
#include "kernels/delta_rule.h"
#include "kernels/gated_norm.h"
#include "kernels/operands.h"

namespace meshtrain::kernels {
namespace {

void check_plain(const at::Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape,
                 const at::Tensor& beside) {
  TORCH_CHECK(tensor.is_contiguous() && tensor.scalar_type() == dtype && tensor.sizes() == shape &&
                  tensor.device() == beside.device(),
              "a kernel expected contiguous ", dtype, shape, " and got ", tensor.dtype(),
              tensor.sizes());
}

at::Tensor raw_time_steps(const DeltaGateInputs& inputs) {
  return inputs.a.to(at::kFloat).add(inputs.dt_bias);
}

}  // namespace

void ConvInputs::check() const {
  check_alike(x, {x});
  check_plain(tail, x.scalar_type(), {x.size(0), tap_count() - 1, x.size(2)}, x);
  check_plain(taps, at::kFloat, {tap_count(), x.size(2)}, x);
  if (offsets.defined()) check_plain(offsets, at::kLong, {x.size(0), x.size(1)}, x);
}

void GatedNormInputs::check() const {
  check_alike(x, {x, gate});
  check_plain(weight, x.scalar_type(), {head_dim()}, x);
  TORCH_CHECK(x.dim() == 2 && x.size(1) % head_dim() == 0);
}

void DeltaTokens::check(const at::Tensor& state) const {
  const auto& [q, k, v] = heads;
  check_alike(q, {q, k});
  check_alike(v, {v});
  TORCH_CHECK(v.dtype() == q.dtype() && v.size(0) == q.size(0) && v.size(1) == q.size(1) &&
                  v.size(2) % q.size(2) == 0,
              "values of ", v.sizes(), " do not fit queries of ", q.sizes());
  check_alike(gates.decay, {gates.decay, gates.beta});
  TORCH_CHECK(gates.decay.scalar_type() == at::kFloat &&
              gates.decay.sizes() == v.sizes().slice(0, 3));
  check_plain(state, at::kFloat, {v.size(0), v.size(2), q.size(3), v.size(3)}, v);
}

DeltaTokens DeltaTokens::slice(int64_t first, int64_t count) const {
  const auto part = [&](const at::Tensor& x) { return x.slice(1, first, first + count); };
  return {.heads = {.q = part(heads.q), .k = part(heads.k), .v = part(heads.v)},
          .gates = {.decay = part(gates.decay), .beta = part(gates.beta)}};
}

DeltaGates delta_gates_forward(const DeltaGateInputs& inputs, const at::Tensor& offsets) {
  const at::Tensor decay =
      at::softplus(raw_time_steps(inputs)).mul_(inputs.a_log.exp().neg_()).exp_();
  if (offsets.defined()) decay.mul_(offsets.ne(0).unsqueeze(2));
  return {.decay = decay, .beta = inputs.b.to(at::kFloat).sigmoid()};
}

DeltaGateInputs delta_gates_backward(const DeltaGates& grads, const DeltaGateInputs& inputs) {
  const at::Tensor raw = raw_time_steps(inputs);
  const at::Tensor grad_steps = grads.decay.mul(inputs.a_log.exp().neg_());
  const at::Tensor grad_a = grad_steps.mul(raw.sigmoid());
  const at::Tensor b = inputs.b.to(at::kFloat);
  return {.a = grad_a,
          .b = b.sigmoid().mul_(b.neg().sigmoid_()).mul_(grads.beta),
          .a_log = at::softplus(raw).mul_(grad_steps).sum(at::IntArrayRef{0, 1}),
          .dt_bias = grad_a.sum(at::IntArrayRef{0, 1})};
}

}  // namespace meshtrain::kernels
