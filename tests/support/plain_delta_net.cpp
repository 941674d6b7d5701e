#include "tests/support/plain_delta_net.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <cmath>

namespace meshtrain::test {

at::Tensor plain_causal_conv(const at::Tensor& x, at::Tensor tail, const at::Tensor& taps,
                             const at::Tensor& starts) {
  std::vector<at::Tensor> sums;
  for (const at::Tensor& token : x.split(1, 1)) {
    const at::Tensor forgets = starts.select(1, std::ssize(sums)).view({-1, 1, 1});
    const at::Tensor window = at::cat({tail.masked_fill(forgets, 0), token}, 1);
    sums.push_back(window.mul(taps).sum(1));
    tail = window.slice(1, 1);
  }
  const at::Tensor sum = at::stack(sums, 1);
  return sum.mul(sum.sigmoid());
}

at::Tensor plain_delta_rule(const PlainDeltaTokens& tokens, at::Tensor& state) {
  const auto unit_rows = [&](const at::Tensor& x) {
    return x.div(x.square().sum(3, true).add(1e-6).sqrt())
        .repeat_interleave(tokens.v.size(2) / x.size(2), 2)
        .unsqueeze(3)
        .unbind(1);
  };
  const auto q = unit_rows(tokens.q);
  const auto k = unit_rows(tokens.k);
  const auto v = tokens.v.unsqueeze(3).unbind(1);
  const auto decay = tokens.log_decay.exp()
                         .masked_fill(tokens.starts.unsqueeze(2), 0)
                         .unflatten(2, {-1, 1, 1})
                         .unbind(1);
  const auto beta = tokens.beta.unflatten(2, {-1, 1, 1}).unbind(1);
  std::vector<at::Tensor> outputs;
  for (size_t t = 0; t < q.size(); ++t) {
    state = state.mul(decay[t]);
    state = state.add(k[t].mT().mul(v[t].sub(k[t].matmul(state)).mul(beta[t])));
    outputs.push_back(q[t].matmul(state).squeeze(2));
  }
  return at::stack(outputs, 1).div(std::sqrt(tokens.q.size(3)));
}

at::Tensor plain_gated_norm(const at::Tensor& x, const at::Tensor& gate, const at::Tensor& weight,
                            double eps) {
  return x.div(x.square().mean(-1, true).add(eps).sqrt()).mul(weight).mul(gate).mul(gate.sigmoid());
}

}  // namespace meshtrain::test
