#include "trainer/planning/unit_cost.h"

#include <ATen/ops/empty.h>

#include "trainer/planning/ledger.h"

namespace meshtrain::trainer {
namespace {

using parallel::Wait;

class NoTransport final : public parallel::Transport {
 public:
  Wait all_gather(const at::Tensor& /*all*/, const at::Tensor& /*own*/) override {
    return [] {};
  }
  Wait reduce_scatter(const at::Tensor& /*own*/, const at::Tensor& /*all*/) override {
    return [] {};
  }
  Wait all_reduce(const at::Tensor& /*values*/) override {
    return [] {};
  }
  Wait exchange(const std::vector<parallel::Message>& /*sends*/,
                const std::vector<parallel::Message>& /*receives*/) override {
    return [] {};
  }
};

PassCost measure(const parallel::World& world, c10::function_ref<void()> pass) {
  MetaLedger& ledger = MetaLedger::get();
  ledger.peak = ledger.live;
  const MetaLedger before = ledger;
  const BytesByAxis sent_before = bytes_sent(world);
  const int64_t in_pieces_before = world.traffic(kAxes[kTp].groups).bytes_exchanged;
  pass();
  PassCost cost{.peak_bytes = ledger.peak - before.live,
                .kept_bytes = ledger.live - before.live,
                .written_bytes = ledger.ever_allocated - before.ever_allocated,
                .sent = bytes_sent(world)};
  cost.tp_bytes_in_pieces = world.traffic(kAxes[kTp].groups).bytes_exchanged - in_pieces_before;
  for (size_t axis = 0; axis < cost.sent.size(); ++axis) cost.sent.at(axis) -= sent_before.at(axis);
  return cost;
}

/// A third of the count is forward. Attention's backward computes its scores again.
void add_flops(UnitCost& cost, const Rehearsal& rehearsal, const nn::Unit& unit, nn::Keep keep) {
  const double tokens =
      static_cast<double>(rehearsal.batch.tokens.numel()) / rehearsal.tensor_degree;
  const auto products = static_cast<double>(unit.flops_per_token(0));
  cost.forward.product_flops = tokens * products / 3;
  cost.forward.attention_flops =
      tokens * (static_cast<double>(unit.flops_per_token(rehearsal.seq_len)) - products) / 3;
  const double again = keep == nn::Keep::kInput ? 1 : 0;
  cost.backward.product_flops = (2 + again) * cost.forward.product_flops;
  cost.backward.attention_flops = (2.5 + again) * cost.forward.attention_flops;
}

}  // namespace

parallel::World imaginary_world(int size) {
  return {0, size, [](const std::string&, int, int) { return std::make_unique<NoTransport>(); }};
}

UnitCost rehearse(const Rehearsal& rehearsal, int unit, nn::Keep keep) {
  const auto options = at::TensorOptions(at::kMeta).dtype(rehearsal.dtype);
  nn::Unit& module = rehearsal.model->unit(unit);
  for (nn::Parameter* parameter : module.parameters()) {
    const parallel::Shape piece = rehearsal.layouts->at(parameter).spec.box_of(0).size;
    parameter->lend_value(at::empty(piece, options));
    parameter->lend_gradient(at::empty(piece, options.dtype(at::kFloat)));
  }
  const auto stream_if = [&](bool wanted) {
    const int64_t tokens = rehearsal.batch.tokens.numel() / rehearsal.tensor_degree;
    return wanted ? at::empty({tokens, rehearsal.model->stream_width()}, options) : at::Tensor();
  };
  nn::Tape tape(rehearsal.batch, nn::Gradients::kOn);
  const parallel::World& world = *rehearsal.world;
  UnitCost cost;
  at::Tensor output;
  cost.forward = measure(world, [&] { output = tape.forward(module, stream_if(unit > 0), keep); });
  cost.backward = measure(
      world, [&] { tape.backward(stream_if(output.defined()), rehearsal.weight_gradients); });
  if (rehearsal.weight_gradients == nn::WeightGradients::kDeferred) {
    cost.weight_gradients = measure(world, [&] { tape.run_deferred_weight_gradients(); });
  }
  // What backward frees, which leaves out the output that is still held here.
  cost.forward.kept_bytes = -cost.backward.kept_bytes - cost.weight_gradients.kept_bytes;
  add_flops(cost, rehearsal, module, keep);
  return cost;
}

}  // namespace meshtrain::trainer
