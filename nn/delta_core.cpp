#include "nn/delta_core.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <numeric>

#include "device/transfer.h"
#include "kernels/gated_norm.h"
#include "nn/detail/delta_scan.h"
#include "nn/detail/neighbours.h"

namespace meshtrain::nn {
namespace {

/// The places of the leaf's inputs.
enum DeltaInput : uint8_t { kQueries, kKeys, kValues, kNormGate, kBetaLogits, kDecayLogits };

/// Returns values whose exponentials lie between those two.
Init logarithms_between(double lowest, double highest) {
  const double reach = std::log(highest / lowest) / 2;
  return {.mean = std::log(lowest) + reach, .std = reach, .cutoff = 1};
}

/// Returns the offsets in their documents of the tokens that the layer goes through, on the device.
at::Tensor offsets_of(const MicroBatch& batch, c10::Device device) {
  if (!batch.documents.defined()) return {};
  const at::Tensor all = offsets_in_documents(batch.documents);
  return device::upload(batch.shared_prefixes ? all : all.index_select(1, batch.positions), device);
}

/// Returns the queries, keys and values side by side, as the convolution takes them.
at::Tensor convolved_columns(const Tensors& inputs) {
  const Tensors joined = join_neighbours({inputs[kQueries], inputs[kKeys], inputs[kValues]}, 1);
  return joined.size() == 1 ? joined[0] : at::cat(joined, 1);
}

void queue_addition(Tape& tape, Parameter& parameter, Range rows, const at::Tensor& gradient) {
  if (parameter.is_frozen()) return;
  tape.queue_weight_gradient(
      [&parameter, rows, gradient] { rows.of(parameter.gradient(), 0).add_(gradient); });
}

}  // namespace

/// One micro-batch's way through the layer, and back.
class DeltaCore::Pass {
 public:
  Pass(DeltaCore& core, Tape& tape, Tensors inputs)
      : core_(&core), tape_(&tape), inputs_(std::move(inputs)), scan_(make_scan()) {}

  at::Tensor forward() {
    const MicroBatch& batch = tape_->batch();
    if (auto* cached = core_->cache_in<DeltaScan::Memory>(batch)) {
      mixed_ = scan_.continue_from(*cached);
    } else if (batch.shared_prefixes || !tape_->wants_gradients()) {
      mixed_ = scan_.forward(/*keeps=*/false)[0];
    } else {
      const Tensors kept = tape_->costly([&] { return scan_.forward(/*keeps=*/true); });
      scan_.keep(kept);
      mixed_ = kept[0];
    }
    if (batch.shared_prefixes)
      mixed_ =
          mixed_.index_select(1, device::upload(batch.shared_prefixes->places, mixed_.device()));
    return kernels::gated_norm_forward(norm_inputs());
  }

  Tensors backward(const at::Tensor& grad) {
    std::vector<int64_t> widths;
    for (const at::Tensor& input : inputs_) widths.push_back(input.size(1));
    // The gradients lie side by side, in the layout of the projections' fused GEMM.
    Tensors results = grad.new_empty({grad.size(0), std::reduce(widths.begin(), widths.end())})
                          .split_with_sizes(widths, 1);
    const kernels::GatedNormGradients of_norm =
        kernels::gated_norm_backward(results[kNormGate], grad.contiguous(), norm_inputs());
    mixed_.reset();
    const DeltaScan::Gradients of_scan =
        scan_.backward(by_sample(convolved_columns(results)), by_sample(of_norm.x));
    const kernels::DeltaGateInputs of_gates =
        kernels::delta_gates_backward(of_scan.gates, gate_inputs());
    by_sample(results[kBetaLogits]).copy_(of_gates.b);
    by_sample(results[kDecayLogits]).copy_(of_gates.a);

    queue_addition(*tape_, *core_->norm_weight_, {.first = 0, .count = core_->heads_.value_dim},
                   of_norm.weight);
    queue_addition(*tape_, *core_->a_log_, core_->value_heads(), of_gates.a_log);
    queue_addition(*tape_, *core_->dt_bias_, core_->value_heads(), of_gates.dt_bias);
    int64_t column = 0;
    for (const Range& rows : core_->channels()) {
      queue_addition(*tape_, *core_->taps_, rows,
                     of_scan.taps.narrow(1, column, rows.count).t().unsqueeze(1));
      column += rows.count;
    }
    return results;
  }

 private:
  [[nodiscard]] at::Tensor by_sample(const at::Tensor& rows) const {
    return rows.unflatten(0, {tape_->batch().tokens.size(0), -1});
  }
  /// A prefix that several sequences share stands before each, so that each starts from its state.
  [[nodiscard]] at::Tensor sequences_of(const at::Tensor& rows) const {
    const auto& shared = tape_->batch().shared_prefixes;
    return by_sample(shared ? rows.index_select(0, shared->sources) : rows);
  }

  [[nodiscard]] kernels::DeltaGateInputs gate_inputs() const {
    const Range heads = core_->value_heads();
    return {.a = sequences_of(inputs_[kDecayLogits]),
            .b = sequences_of(inputs_[kBetaLogits]),
            .a_log = heads.of(core_->a_log_->value(), 0),
            .dt_bias = heads.of(core_->dt_bias_->value(), 0)};
  }
  [[nodiscard]] kernels::GatedNormInputs norm_inputs() const {
    return {.x = mixed_.flatten(0, 1),
            .gate = inputs_[kNormGate],
            .weight = core_->norm_weight_->value(),
            .eps = core_->norm_eps_};
  }

  [[nodiscard]] DeltaScan make_scan() const {
    const MicroBatch& batch = tape_->batch();
    const at::Tensor offsets = offsets_of(batch, inputs_[0].device());
    Tensors taps;
    for (const Range& rows : core_->channels())
      taps.push_back(rows.of(core_->taps_->value(), 0).squeeze(1).t());
    // Context-parallel ranks score different rows of shared prefixes, each of which is whole.
    return {core_->local_heads(),
            batch.shared_prefixes ? std::make_shared<const StateRelay>() : core_->relay_,
            {.x = sequences_of(convolved_columns(inputs_)),
             .taps = at::cat(taps, 1).to(at::kFloat).contiguous(),
             .offsets = offsets},
            kernels::delta_gates_forward(gate_inputs(), offsets)};
  }

  DeltaCore* core_;
  Tape* tape_;
  Tensors inputs_;
  DeltaScan scan_;
  at::Tensor mixed_;  ///< the delta rule's result
};

// The decays start as Mamba 2's do (Dao and Gu 2024), with memories of one to a thousand tokens.
DeltaCore::DeltaCore(Module& parent, std::string_view name, DeltaHeads heads, int64_t taps,
                     double norm_eps)
    : TokenMixer(parent, name),
      heads_(heads),
      norm_eps_(norm_eps),
      key_heads_{.first = 0, .count = heads.key},
      taps_(&add_parameter("conv.weight", {(2 * heads.key_width()) + heads.value_width(), 1, taps},
                           Init::normal(1 / std::sqrt(3 * static_cast<double>(taps))))),
      norm_weight_(&add_parameter("norm.weight", {heads.value_dim}, Init::ones())),
      a_log_(&add_parameter("a_log", {heads.value}, logarithms_between(1, 16))),
      dt_bias_(&add_parameter("dt_bias", {heads.value}, logarithms_between(1e-3, 0.1))) {
  // These two are exponents, so bfloat16 would move a rate of decay by percents.
  a_log_->keep_in_float32();
  dt_bias_->keep_in_float32();
}

Support DeltaCore::support() const {
  Support support = Support::all();
  support.bitwise = false;
  return support;
}

// A token reads the state twice and writes it once, and backward takes twice as much.
int64_t DeltaCore::flops_per_token() const { return 18 * heads_.value_width() * heads_.key_dim; }

DeltaHeads DeltaCore::local_heads() const {
  DeltaHeads local = heads_;
  local.key = key_heads_.count;
  local.value = value_heads().count;
  return local;
}

Range DeltaCore::value_heads() const {
  return {.first = key_heads_.first * heads_.group(), .count = key_heads_.count * heads_.group()};
}

std::vector<Range> DeltaCore::channels() const {
  const DeltaHeads local = local_heads();
  const int64_t first_key = key_heads_.first * heads_.key_dim;
  const int64_t first_value = value_heads().first * heads_.value_dim;
  return {{.first = first_key, .count = local.key_width()},
          {.first = heads_.key_width() + first_key, .count = local.key_width()},
          {.first = (2 * heads_.key_width()) + first_value, .count = local.value_width()}};
}

at::Tensor DeltaCore::forward(Tape& tape, const Tensors& projected) {
  return tape.apply({this}, projected, [&](const Tensors& inputs) { return run(tape, inputs); })[0];
}

LeafResult DeltaCore::run(Tape& tape, const Tensors& inputs) {
  if (key_heads_.count == 0) {
    // Every tensor is empty, and backward must still reach the projections' collectives.
    return {.outputs = {inputs[kValues].clone()},
            .backward = [count = inputs.size()](const Tensors& grads) {
              return Tensors(count, grads[0]);
            }};
  }
  Pass pass(*this, tape, inputs);
  const at::Tensor out = pass.forward();
  auto backward = [done = std::move(pass)](const Tensors& grads) mutable {
    return done.backward(grads[0]);
  };
  return {.outputs = {out}, .backward = std::move(backward), .saved = inputs};
}

}  // namespace meshtrain::nn
