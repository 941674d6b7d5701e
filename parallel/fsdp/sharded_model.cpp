#include "parallel/fsdp/sharded_model.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::parallel {

ShardedModel::ShardedModel(nn::Model& model, const Layouts& layouts, World& world,
                           const DeviceMesh& data_mesh, const std::vector<UnitRange>& stages,
                           const FsdpOptions& options)
    : model_(&model),
      trace_(world.trace()),
      tensor_group_(group_of(world, layouts.begin()->second.spec.mesh(), "tp")),
      order_(model, stages, options,
             [&, parallel =
                     DataParallel(world, data_mesh)](const std::vector<nn::Parameter*>& members) {
               groups_.push_back(
                   std::make_unique<ParamGroup>(members, layouts, parallel, options.compute));
               std::ranges::copy(groups_.back()->parameters(), std::back_inserter(parameters_));
               return groups_.back().get();
             }) {}

StateDict ShardedModel::state_dict() const {
  StateDict state;
  for (const ShardedParameter& sharded : parameters_) {
    state.emplace(sharded.parameter->name(), sharded.weight);
  }
  return state;
}

void ShardedModel::initialize(int64_t seed) {
  for (const ShardedParameter& sharded : parameters_) {
    sharded.parameter->fill_initial(sharded.weight.local(), sharded.weight.box().offset, seed);
  }
  weights_loaded();
}

void ShardedModel::adopt(const StateDict& values) {
  for (const auto& [name, weight] : state_dict()) {
    const auto given = values.find(name);
    if (given == values.end() || given->second.spec().shape() != weight.spec().shape() ||
        given->second.box().intersection(weight.box()).numel() != weight.box().numel()) {
      throw Error("FSDP was not given ", name, " in the layout that the plan has for it");
    }
    weight.local().copy_(view_of(given->second.local(), given->second.box(), weight.box()));
  }
  weights_loaded();
}

void ShardedModel::weights_loaded() {
  for (const auto& group : groups_) group->refresh_compute_copy();
}

void ShardedModel::weights_stepped() {
  for (const auto& group : groups_) group->release();
}

void ShardedModel::clear_gradients() {
  for (const auto& group : groups_) group->clear_gradients();
}

Trace::Span ShardedModel::span(const char* work, int unit) const {
  const std::string& name = model_->unit(unit).name();
  const std::string_view role = unit == 0 ? "embedding" : "head";
  return trace_.span(Trace::Kind::kWork, "unit", name.empty() ? role : name, " ", work);
}

at::Tensor ShardedModel::forward(UnitRange units, nn::Tape& tape, at::Tensor stream) {
  order_.forward(units, tape.wants_gradients() ? nn::Gradients::kOn : nn::Gradients::kOff,
                 [&](int unit) {
                   const auto traced = span("forward", unit);
                   stream = tape.forward(model_->unit(unit), stream, order_.keep_of(unit));
                 });
  return stream;
}

at::Tensor ShardedModel::backward_unit(int unit, nn::Tape& tape, const at::Tensor& grad,
                                       nn::WeightGradients when) {
  const auto traced = span("backward", unit);
  return tape.backward(grad, when);
}

at::Tensor ShardedModel::backward(UnitRange units, nn::Tape& tape, at::Tensor grad, Reduce reduce) {
  order_.backward(units, reduce, [&](int unit) {
    grad = backward_unit(unit, tape, grad, nn::WeightGradients::kNow);
  });
  return grad;
}

at::Tensor ShardedModel::backward_inputs(UnitRange units, nn::Tape& tape, at::Tensor grad) {
  order_.backward_inputs(units, [&](int unit) {
    grad = backward_unit(unit, tape, grad, nn::WeightGradients::kDeferred);
  });
  return grad;
}

void ShardedModel::backward_weights(UnitRange units, nn::Tape& tape, Reduce reduce) {
  order_.backward_weights(units, reduce, [&](int unit) {
    const auto traced = span("weight gradients", unit);
    tape.run_deferred_weight_gradients();
  });
}

void ShardedModel::finish_gradients() {
  order_.finish_reductions();
  for (const auto& group : groups_) group->finish_replica_sum();
  sum_partial_gradients();
}

// Once a step, on the shards, and in one collective: they are mostly norm weights.
void ShardedModel::sum_partial_gradients() {
  std::vector<at::Tensor> partial;
  for (const ShardedParameter& sharded : parameters_) {
    if (sharded.partial_gradient) partial.push_back(sharded.gradient.local().flatten());
  }
  if (tensor_group_.size() == 1 || partial.empty()) return;
  const at::Tensor joined = at::cat(partial);
  tensor_group_.all_reduce(joined)();
  int64_t offset = 0;
  for (const at::Tensor& gradient : partial) {
    gradient.copy_(joined.narrow(0, offset, gradient.numel()));
    offset += gradient.numel();
  }
}

}  // namespace meshtrain::parallel
