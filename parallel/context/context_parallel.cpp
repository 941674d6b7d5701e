#include "parallel/context/context_parallel.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "device/transfer.h"
#include "diagnostics/error.h"
#include "nn/attention_core.h"
#include "nn/delta_core.h"
#include "nn/router.h"

namespace meshtrain::parallel {
namespace {

using kernels::AttentionOutput;
using kernels::Qkv;
using nn::LocalAttention;

/// Keys and values travel together, as [seq, 2, batch, heads, head_dim].
at::Tensor pack(const Qkv& inputs) {
  return at::stack({inputs.k.transpose(0, 1), inputs.v.transpose(0, 1)}, 1).contiguous();
}

Qkv unpack(const at::Tensor& q, const at::Tensor& packed) {
  return {
      .q = q, .k = packed.select(1, 0).transpose(0, 1), .v = packed.select(1, 1).transpose(0, 1)};
}

void write_key_gradients(const Qkv& gradients, const at::Tensor& packed) {
  const Qkv summed = unpack({}, packed);
  gradients.k.copy_(summed.k);
  gradients.v.copy_(summed.v);
}

/// The base of the key exchanges over a context-parallel group.
class GroupKeys : public nn::KeyExchange {
 public:
  explicit GroupKeys(Group group) : group_(std::move(group)) {}

 protected:
  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] at::Tensor positions_of(int index, const at::Tensor& q) const {
    return context_positions(q.size(1) * group_.size(), index, group_.size());
  }

 private:
  Group group_;
};

/// All-gathers the keys and values. Backward gathers them again, so that no rank keeps the whole
/// sequence's for every layer.
class GatheredKeys final : public GroupKeys {
 public:
  using GroupKeys::GroupKeys;

  [[nodiscard]] AttentionOutput forward(const LocalAttention& attention,
                                        const Qkv& inputs) const override {
    const auto [positions, order] = positions_by_rank(inputs.q).sort();
    return attention.forward(unpack(inputs.q, gather(inputs, order)), positions);
  }

  void backward(const LocalAttention& attention, const Qkv& gradients, const at::Tensor& grad_out,
                const Qkv& inputs, const AttentionOutput& output) const override {
    const at::Tensor by_rank = positions_by_rank(inputs.q);
    const auto [positions, order] = by_rank.sort();
    const at::Tensor keys = gather(inputs, order);
    const at::Tensor shares = keys.new_empty(keys.sizes());
    attention.backward(unpack(gradients.q, shares), grad_out, unpack(inputs.q, keys), output,
                       positions);
    const at::Tensor own = keys.new_empty(keys.narrow(0, 0, inputs.q.size(1)).sizes());
    group().reduce_scatter(own, shares.index_select(0, device::upload(by_rank, own.device())))();
    write_key_gradients(gradients, own);
  }

 private:
  [[nodiscard]] at::Tensor positions_by_rank(const at::Tensor& q) const {
    std::vector<at::Tensor> parts(group().size());
    for (int index = 0; index < group().size(); ++index) parts[index] = positions_of(index, q);
    return at::cat(parts);
  }
  [[nodiscard]] at::Tensor gather(const Qkv& inputs, const at::Tensor& order) const {
    return group()
        .stack(pack(inputs))
        .flatten(0, 1)
        .index_select(0, device::upload(order, inputs.q.device()));
  }
};

/// Ring attention (Liu et al. 2023). Partial outputs are merged by their log-sum-exps.
class RingKeys final : public GroupKeys {
 public:
  using GroupKeys::GroupKeys;

  [[nodiscard]] AttentionOutput forward(const LocalAttention& attention,
                                        const Qkv& inputs) const override {
    AttentionOutput total;
    for_each_part(inputs, [&](const at::Tensor& keys, const at::Tensor& positions) {
      const AttentionOutput part = attention.forward(unpack(inputs.q, keys), positions);
      if (!total.out.defined()) {
        // The first part is the rank's own, where each query sees itself. So no sum is empty.
        total = {.out = part.out.to(at::kFloat), .log_sum_exp = part.log_sum_exp};
        return;
      }
      const at::Tensor share = part.log_sum_exp.sub(total.log_sum_exp).sigmoid_();
      total.out.lerp_(part.out.to(at::kFloat), share.transpose(1, 2).unsqueeze(-1));
      total.log_sum_exp = total.log_sum_exp.logaddexp(part.log_sum_exp);
    });
    return {.out = total.out.to(inputs.q.scalar_type()), .log_sum_exp = total.log_sum_exp};
  }

  // A key-value block's gradient follows it round the ring, one step behind, back to its owner.
  void backward(const LocalAttention& attention, const Qkv& gradients, const at::Tensor& grad_out,
                const Qkv& inputs, const AttentionOutput& output) const override {
    const at::Tensor grad_q = inputs.q.new_zeros(inputs.q.sizes(), at::kFloat);
    std::function<at::Tensor()> arriving;
    for_each_part(inputs, [&](const at::Tensor& keys, const at::Tensor& positions) {
      const at::Tensor share = keys.new_empty(keys.sizes());
      attention.backward(unpack(gradients.q, share), grad_out, unpack(inputs.q, keys), output,
                         positions);
      grad_q.add_(gradients.q);
      arriving = pass_on(arriving ? arriving().add_(share) : share.to(at::kFloat));
    });
    gradients.q.copy_(grad_q);
    write_key_gradients(gradients, arriving());
  }

 private:
  /// Sends to the next rank. Calling the result waits for the previous rank's tensor.
  [[nodiscard]] std::function<at::Tensor()> pass_on(const at::Tensor& outgoing) const {
    const at::Tensor incoming = outgoing.new_empty(outgoing.sizes());
    return [wait = group().shift(outgoing, incoming), incoming] {
      wait();
      return incoming;
    };
  }

  void for_each_part(const Qkv& inputs,
                     c10::function_ref<void(const at::Tensor&, const at::Tensor&)> use) const {
    const int size = group().size();
    at::Tensor keys = pack(inputs);
    for (int step = 0; step < size; ++step) {
      const auto next = step + 1 < size ? pass_on(keys) : nullptr;
      use(keys, positions_of((group().rank() + size - step) % size, inputs.q));
      if (next) keys = next();
    }
  }
};

/// Under zigzag sharding a sample's order goes out along the ranks and back, and so does its
/// reverse. Only which of a rank's two stretches comes first differs between the two.
class ZigzagRelay final : public nn::StateRelay {
 public:
  explicit ZigzagRelay(Group group) : group_(std::move(group)) {}

  [[nodiscard]] int64_t stretches() const override { return 2; }

  void walk(Order order, const at::Tensor& state, Step step) const override {
    const int rank = group_.rank();
    const int64_t first = order == Order::kFirstToLast ? 0 : 1;
    receive(state, rank - 1);
    step(first);
    send(state, rank + 1);
    receive(state, rank + 1);
    step(1 - first);
    send(state, rank - 1);
  }

 private:
  [[nodiscard]] bool exists(int peer) const { return peer >= 0 && peer < group_.size(); }
  void send(const at::Tensor& state, int peer) const {
    if (exists(peer)) group_.exchange({{.tensor = state, .peer = peer}}, {})();
  }
  void receive(const at::Tensor& state, int peer) const {
    if (exists(peer)) group_.exchange({}, {{.tensor = state, .peer = peer}})();
  }

  Group group_;
};

}  // namespace

at::Tensor context_positions(int64_t seq_len, int index, int degree) {
  const at::Tensor all = at::arange(seq_len, at::kLong);
  if (degree == 1) return all;
  const at::Tensor pieces = all.view({int64_t{2} * degree, -1});
  return at::cat({pieces[index], pieces[(2 * degree) - 1 - index]});
}

void apply_context_parallel(nn::Module& model, const Group& group, ContextMethod method) {
  if (group.size() == 1) return;
  const auto gathered = std::make_shared<GatheredKeys>(group);
  const auto ring = std::make_shared<RingKeys>(group);
  for (nn::Module* module : model.modules()) {
    const auto* mixer = dynamic_cast<const nn::TokenMixer*>(module);
    if (mixer != nullptr && !mixer->support().context_parallel) {
      throw InputError(mixer->name(), " mixes tokens, and does not declare that it supports ",
                       "context parallelism. Set parallelism.context_parallel_degree = 1");
    }
    if (auto* router = dynamic_cast<nn::Router*>(module))
      router->add_sample_split([group](const at::Tensor& counts) { group.all_reduce(counts)(); });
    if (auto* delta = dynamic_cast<nn::DeltaCore*>(module))
      delta->set_relay(std::make_shared<ZigzagRelay>(group));
    auto* core = dynamic_cast<nn::AttentionCore*>(module);
    if (core == nullptr) continue;
    // FlashAttention measures a window in keys, so it needs them without the gaps of a ring's.
    if (method == ContextMethod::kRing && core->sliding_window() == 0) {
      core->set_key_exchange(ring);
    } else {
      core->set_key_exchange(gathered);
    }
  }
}

}  // namespace meshtrain::parallel
