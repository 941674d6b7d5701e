#include "planner/meta_run.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <typeindex>

#include "planner/ledger.h"
#include "trainer/micro_batches.h"
#include "trainer/parallel_model.h"

namespace meshtrain::planner {
namespace {

using parallel::Wait;

/// With this transport, one process can be rank 0 of a run of any size. Its messages go nowhere.
class NoTransport final : public parallel::Transport {
 public:
  Wait all_gather(const at::Tensor& /*all*/, const at::Tensor& /*local*/) override {
    return [] {};
  }
  Wait reduce_scatter(const at::Tensor& /*local*/, const at::Tensor& /*all*/) override {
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
  const BytesByAxis sent_before = report::bytes_sent(world);
  const int64_t in_pieces_before = world.traffic(report::kAxes[kTp].groups).bytes_exchanged;
  pass();
  PassCost cost{.peak_bytes = ledger.peak - before.live, .kept_bytes = ledger.live - before.live};
  cost.written_bytes = static_cast<double>(ledger.ever_allocated - before.ever_allocated);
  cost.tp_bytes_in_pieces =
      world.traffic(report::kAxes[kTp].groups).bytes_exchanged - in_pieces_before;
  std::ranges::transform(report::bytes_sent(world), sent_before, cost.sent.begin(), std::minus());
  return cost;
}

/// A third of a unit's FLOPs are those of forward. Attention's backward computes its scores again.
void add_flops(UnitCost& cost, const MetaRun& run, const nn::Unit& unit, nn::Keep keep) {
  const double tokens = static_cast<double>(run.batch.tokens.numel()) / run.tensor_degree;
  const auto gemms = static_cast<double>(unit.flops_per_token(0));
  cost.forward.product_flops = tokens * gemms / 3;
  cost.forward.attention_flops =
      tokens * (static_cast<double>(unit.flops_per_token(run.seq_len)) - gemms) / 3;
  cost.forward.unit_passes = 1;
  cost.forward.weights_multiplied = gemms / 6 / run.tensor_degree;
  const double again = keep == nn::Keep::kInput ? 1 : 0;
  cost.backward.product_flops = (2 + again) * cost.forward.product_flops;
  cost.backward.attention_flops = (2.5 + again) * cost.forward.attention_flops;
}

/// What the cost of a unit depends on, as far as that shows without running it.
struct UnitKind {
  bool operator==(const UnitKind&) const = default;

  std::vector<int64_t> numbers;
  std::vector<std::type_index> types;
  std::vector<parallel::DTensorSpec> specs;
};

UnitKind kind_of(const MetaRun& run, int index) {
  const nn::Model& model = *run.model;
  nn::Unit& unit = model.unit(index);
  UnitKind kind{.numbers = {index == 0 ? 0 : model.width_after(index - 1),
                            index == model.unit_count() - 1 ? 0 : model.width_after(index),
                            unit.flops_per_token(run.seq_len)}};
  for (const nn::Module* module : unit.modules()) kind.types.emplace_back(typeid(*module));
  for (const nn::Parameter* parameter : unit.parameters()) {
    kind.specs.push_back(run.layouts.at(parameter).spec);
    kind.numbers.push_back(parameter->is_frozen() ? 1 : 0);
    kind.numbers.push_back(static_cast<int64_t>(parameter->dtype_for(run.dtype)));
  }
  return kind;
}

at::Tensor stream_after(const MetaRun& run, int unit) {
  if (unit < 0) return {};
  const int64_t tokens = run.batch.tokens.numel() / run.tensor_degree;
  return at::empty({tokens, run.model->width_after(unit)},
                   at::TensorOptions(at::kMeta).dtype(run.dtype));
}

void lend_meta_tensors(const nn::Unit& unit, const MetaRun& run) {
  const auto empty = [](const parallel::Shape& shape, at::ScalarType dtype) {
    return at::empty(shape, at::TensorOptions(at::kMeta).dtype(dtype));
  };
  for (nn::Parameter* parameter : unit.parameters()) {
    parallel::Shape piece = run.layouts.at(parameter).spec.box_of(0).size;
    const nn::WeightStorage storage = parameter->storage(run.dtype);
    parameter->lend_value(empty(piece, storage.gathered.dtype));
    if (storage.sum.limbs > 0) piece.push_back(storage.sum.limbs);
    parameter->lend_gradient(empty(piece, storage.sum.dtype));
  }
  for (nn::Buffer* buffer : unit.buffers()) {
    buffer->lend_value(empty(buffer->shape(), at::kFloat));
    buffer->lend_statistics(empty(buffer->shape(), at::kDouble));
  }
}

UnitCost least_cost(const MetaRun& run, int unit, nn::Keep keep) {
  const int64_t input = unit == 0 ? 0 : run.stream_bytes(unit - 1);
  UnitCost cost{.forward = {.peak_bytes = input, .kept_bytes = input},
                .backward = {.kept_bytes = -input}};
  add_flops(cost, run, run.model->unit(unit), keep);
  return cost;
}

UnitCost measured_cost(const MetaRun& run, int unit, nn::Keep keep) {
  nn::Unit& module = run.model->unit(unit);
  lend_meta_tensors(module, run);
  nn::Tape tape(run.batch, nn::Gradients::kOn);
  const parallel::World& world = run.world;
  UnitCost cost;
  at::Tensor output;
  cost.forward =
      measure(world, [&] { output = tape.forward(module, stream_after(run, unit - 1), keep); });
  cost.backward = measure(world, [&] {
    tape.backward(output.defined() ? output.new_empty(output.sizes()) : at::Tensor(),
                  run.weight_gradients);
  });
  if (run.weight_gradients == nn::WeightGradients::kDeferred) {
    cost.weight_gradients = measure(world, [&] { tape.run_deferred_weight_gradients(); });
  }
  // Forward keeps what backward frees. That leaves out the output, which is still held here.
  cost.forward.kept_bytes = -cost.backward.kept_bytes - cost.weight_gradients.kept_bytes;
  add_flops(cost, run, module, keep);
  return cost;
}

}  // namespace

void Work::add(const Work& more, int64_t repeats) {
  for (size_t axis = 0; axis < sent.size(); ++axis) sent.at(axis) += repeats * more.sent.at(axis);
  tp_bytes_in_pieces += repeats * more.tp_bytes_in_pieces;
  const auto times = static_cast<double>(repeats);
  product_flops += times * more.product_flops;
  attention_flops += times * more.attention_flops;
  written_bytes += times * more.written_bytes;
  unit_passes += times * more.unit_passes;
  weights_multiplied += times * more.weights_multiplied;
}

MetaRun::MetaRun(const job::StepSpec& spec, const data::BatchSpec& batch_spec,
                 at::ScalarType compute_dtype, UnitCode code)
    : model(trainer::build_transformed(spec)),
      world(0, spec.mesh.layout.world_size(),
            [](const std::string&, int, int, parallel::GroupKind) {
              return std::make_unique<NoTransport>();
            }),
      layouts(trainer::split_units(*model, spec, world)),
      dtype(compute_dtype),
      seq_len(batch_spec.seq_len),
      tensor_degree(spec.mesh.layout.tp),
      runs_units(planner::runs_units(code, spec)) {
  MetaLedger::get();  // The ledger must be installed before the first meta tensor is made.
  batch = trainer::micro_batch_without_data(spec, batch_spec);
  std::vector<UnitKind> kinds;
  for (int unit = 0; unit < model->unit_count(); ++unit) {
    const UnitKind& kind = kinds.emplace_back(kind_of(*this, unit));
    first_of_kind.push_back(static_cast<int>(std::ranges::find(kinds, kind) - kinds.begin()));
  }
}

UnitCost MetaRun::cost_of(int unit, nn::Keep keep) {
  try {
    if (runs_units) return measured_cost(*this, unit, keep);
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    uncosted.emplace(model->label_of(unit),
                     cause.substr(0, std::min(cause.find('\n'), cause.find(". "))));
  }
  return least_cost(*this, unit, keep);
}

int64_t MetaRun::forward_peak_bytes(int unit) const {
  nn::Unit& module = model->unit(unit);
  lend_meta_tensors(module, *this);
  nn::Tape tape(batch, nn::Gradients::kOff);
  const auto forward = [&] {
    tape.forward(module, stream_after(*this, unit - 1), nn::Keep::kEverything);
  };
  return measure(world, forward).peak_bytes;
}

int64_t MetaRun::stream_bytes(int unit) const {
  return batch.tokens.numel() / tensor_degree * model->width_after(unit) *
         static_cast<int64_t>(c10::elementSize(dtype));
}

}  // namespace meshtrain::planner
