#include "trainer/planning/unit_cost.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <typeindex>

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
  const auto gemms = static_cast<double>(unit.flops_per_token(0));
  cost.forward.product_flops = tokens * gemms / 3;
  cost.forward.attention_flops =
      tokens * (static_cast<double>(unit.flops_per_token(rehearsal.seq_len)) - gemms) / 3;
  const double again = keep == nn::Keep::kInput ? 1 : 0;
  cost.backward.product_flops = (2 + again) * cost.forward.product_flops;
  cost.backward.attention_flops = (2.5 + again) * cost.forward.attention_flops;
}

/// What the price of a unit depends on, as far as that shows without running it.
struct UnitKind {
  bool operator==(const UnitKind&) const = default;

  std::vector<int64_t> numbers;
  std::vector<std::type_index> types;
  std::vector<parallel::DTensorSpec> specs;
};

UnitKind kind_of(const Rehearsal& rehearsal, int index) {
  const nn::Model& model = *rehearsal.model;
  nn::Unit& unit = model.unit(index);
  UnitKind kind{.numbers = {index == 0 ? 0 : model.width_after(index - 1),
                            index == model.unit_count() - 1 ? 0 : model.width_after(index),
                            unit.flops_per_token(rehearsal.seq_len)}};
  for (const nn::Module* module : unit.modules()) kind.types.emplace_back(typeid(*module));
  for (const nn::Parameter* parameter : unit.parameters()) {
    kind.specs.push_back(rehearsal.layouts->at(parameter).spec);
    kind.numbers.push_back(parameter->is_frozen() ? 1 : 0);
    kind.numbers.push_back(static_cast<int64_t>(parameter->dtype_for(rehearsal.dtype)));
  }
  return kind;
}

at::Tensor stream_after(const Rehearsal& rehearsal, int unit) {
  if (unit < 0) return {};
  const int64_t tokens = rehearsal.batch.tokens.numel() / rehearsal.tensor_degree;
  return at::empty({tokens, rehearsal.model->width_after(unit)},
                   at::TensorOptions(at::kMeta).dtype(rehearsal.dtype));
}

void lend_meta_tensors(const nn::Unit& unit, const Rehearsal& rehearsal) {
  const auto empty = [](const parallel::Shape& shape, at::ScalarType dtype) {
    return at::empty(shape, at::TensorOptions(at::kMeta).dtype(dtype));
  };
  for (nn::Parameter* parameter : unit.parameters()) {
    const parallel::Shape piece = rehearsal.layouts->at(parameter).spec.box_of(0).size;
    parameter->lend_value(empty(piece, parameter->dtype_for(rehearsal.dtype)));
    parallel::Shape in_limbs = piece;
    in_limbs.push_back(parameter->gradient_limbs());
    parameter->lend_gradient(in_limbs.back() == 0 ? empty(piece, at::kFloat)
                                                  : empty(in_limbs, at::kLong));
  }
  for (nn::Buffer* buffer : unit.buffers()) {
    buffer->lend_value(empty(buffer->shape(), at::kFloat));
    buffer->lend_statistics(empty(buffer->shape(), at::kDouble));
  }
}

}  // namespace

std::vector<int> first_of_each_kind(const Rehearsal& rehearsal) {
  std::vector<std::pair<UnitKind, int>> seen;
  std::vector<int> first;
  for (int unit = 0; unit < rehearsal.model->unit_count(); ++unit) {
    UnitKind kind = kind_of(rehearsal, unit);
    const auto known = std::ranges::find(seen, kind, &std::pair<UnitKind, int>::first);
    first.push_back(known == seen.end() ? unit : known->second);
    if (known == seen.end()) seen.emplace_back(std::move(kind), unit);
  }
  return first;
}

int64_t stream_bytes(const Rehearsal& rehearsal, int unit) {
  return rehearsal.batch.tokens.numel() / rehearsal.tensor_degree *
         rehearsal.model->width_after(unit) *
         static_cast<int64_t>(c10::elementSize(rehearsal.dtype));
}

UnitCost least_cost(const Rehearsal& rehearsal, int unit, nn::Keep keep) {
  const int64_t input = unit == 0 ? 0 : stream_bytes(rehearsal, unit - 1);
  UnitCost cost{.forward = {.peak_bytes = input, .kept_bytes = input},
                .backward = {.kept_bytes = -input}};
  add_flops(cost, rehearsal, rehearsal.model->unit(unit), keep);
  return cost;
}

parallel::World imaginary_world(int size) {
  return {0, size, [](const std::string&, int, int) { return std::make_unique<NoTransport>(); }};
}

int64_t forward_peak_bytes(const Rehearsal& rehearsal, int unit) {
  nn::Unit& module = rehearsal.model->unit(unit);
  lend_meta_tensors(module, rehearsal);
  nn::Tape tape(rehearsal.batch, nn::Gradients::kOff);
  return measure(*rehearsal.world,
                 [&] {
                   tape.forward(module, stream_after(rehearsal, unit - 1), nn::Keep::kEverything);
                 })
      .peak_bytes;
}

UnitCost rehearse(const Rehearsal& rehearsal, int unit, nn::Keep keep) {
  nn::Unit& module = rehearsal.model->unit(unit);
  lend_meta_tensors(module, rehearsal);
  nn::Tape tape(rehearsal.batch, nn::Gradients::kOn);
  const parallel::World& world = *rehearsal.world;
  UnitCost cost;
  at::Tensor output;
  cost.forward = measure(
      world, [&] { output = tape.forward(module, stream_after(rehearsal, unit - 1), keep); });
  cost.backward = measure(world, [&] {
    tape.backward(output.defined() ? output.new_empty(output.sizes()) : at::Tensor(),
                  rehearsal.weight_gradients);
  });
  if (rehearsal.weight_gradients == nn::WeightGradients::kDeferred) {
    cost.weight_gradients = measure(world, [&] { tape.run_deferred_weight_gradients(); });
  }
  // What backward frees, which leaves out the output that is still held here.
  cost.forward.kept_bytes = -cost.backward.kept_bytes - cost.weight_gradients.kept_bytes;
  add_flops(cost, rehearsal, module, keep);
  return cost;
}

}  // namespace meshtrain::trainer
