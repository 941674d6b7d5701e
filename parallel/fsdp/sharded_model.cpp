#include "parallel/fsdp/sharded_model.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::parallel {
namespace {

constexpr int kNoUnit = -1;

/// The units that use each parameter, in order.
std::map<const nn::Parameter*, std::vector<int>> users_of_parameters(const nn::Model& model) {
  std::map<const nn::Parameter*, std::vector<int>> users;
  for (int unit = 0; unit < model.unit_count(); ++unit) {
    for (const nn::Parameter* parameter : model.unit(unit).parameters()) {
      users[parameter].push_back(unit);
    }
  }
  return users;
}

}  // namespace

ShardedModel::ShardedModel(nn::Model& model, const Layouts& layouts, World& world,
                           const DeviceMesh& data_mesh, const std::vector<UnitRange>& stages,
                           FsdpOptions options)
    : model_(&model),
      options_(std::move(options)),
      trace_(world.trace()),
      tensor_group_(group_of(world, layouts.begin()->second.spec.mesh(), "tp")) {
  const DataParallel parallel(world, data_mesh);
  for (const UnitRange& stage : stages) {
    for (int unit = stage.begin; unit < stage.end; ++unit) units_[unit] = {};
  }
  // Parameters with the same users make a group, so a tied weight has one of its own.
  const auto users = users_of_parameters(model);
  std::map<std::vector<int>, ParamGroup*> group_for_users;
  for (auto& [unit, unit_groups] : units_) {
    std::map<std::vector<int>, std::vector<nn::Parameter*>> members;
    for (nn::Parameter* parameter : model.unit(unit).parameters()) {
      members[users.at(parameter)].push_back(parameter);
    }
    for (const auto& [shared_by, parameters] : members) {
      ParamGroup*& group = group_for_users[shared_by];
      if (group == nullptr) {
        groups_.push_back(
            std::make_unique<ParamGroup>(parameters, layouts, parallel, options_.compute));
        group = groups_.back().get();
        unit_groups.completed.push_back(group);
        std::ranges::copy(group->parameters(), std::back_inserter(parameters_));
      }
      unit_groups.used.push_back(group);
    }
  }
}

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

void ShardedModel::gather(int unit, int next_unit) {
  for (ParamGroup* group : units_.at(unit).used) group->start_gather();
  for (ParamGroup* group : units_.at(unit).used) group->gather();
  if (!options_.prefetch || next_unit == kNoUnit) return;
  for (ParamGroup* group : units_.at(next_unit).used) group->start_gather();
}

at::Tensor ShardedModel::forward(UnitRange units, nn::Tape& tape, at::Tensor stream) {
  const int head = model_->unit_count() - 1;
  for (int unit = units.begin; unit < units.end; ++unit) {
    const auto traced = span("forward", unit);
    gather(unit, unit + 1 < units.end ? unit + 1 : kNoUnit);
    if (unit == head && tape.wants_gradients()) open_gradients(unit);
    const bool is_block = unit > 0 && unit < head;
    stream = tape.forward(model_->unit(unit), stream,
                          is_block ? options_.keep(unit - 1) : nn::Keep::kEverything);
    release_after_forward(unit, units, tape);
  }
  return stream;
}

void ShardedModel::release_after_forward(int unit, UnitRange units, const nn::Tape& tape) {
  if (options_.reshard == Reshard::kNever) return;
  const int count = model_->unit_count();
  const bool may_keep = options_.reshard == Reshard::kDefault && units.end == count;
  // Backward starts with the head, and would prefetch the last block at once.
  if (may_keep && tape.wants_gradients() && unit > 0 && unit >= count - 2) return;
  for (ParamGroup* group : units_.at(unit).used) {
    const bool head_is_yet_to_use_it =
        may_keep && unit < count - 1 && std::ranges::count(units_.at(count - 1).used, group) > 0;
    if (!head_is_yet_to_use_it) group->release();
  }
}

void ShardedModel::open_gradients(int unit) {
  for (ParamGroup* group : units_.at(unit).used) group->open_gradients();
}

at::Tensor ShardedModel::backward_unit(int unit, UnitRange units, nn::Tape& tape,
                                       const at::Tensor& grad, nn::WeightGradients when) {
  const auto traced = span("backward", unit);
  const auto needs_weights = [&](int index) {
    return index >= units.begin && model_->unit(index).backward_reads_weights();
  };
  if (needs_weights(unit)) gather(unit, needs_weights(unit - 1) ? unit - 1 : kNoUnit);
  at::Tensor grad_input = tape.backward(grad, when);
  if (options_.reshard != Reshard::kNever) {
    for (ParamGroup* group : units_.at(unit).used) group->release();
  }
  return grad_input;
}

at::Tensor ShardedModel::backward(UnitRange units, nn::Tape& tape, at::Tensor grad, Reduce reduce) {
  for (int unit = units.end - 1; unit >= units.begin; --unit) {
    open_gradients(unit);
    grad = backward_unit(unit, units, tape, grad, nn::WeightGradients::kNow);
    reduce_gradients(unit, reduce);
  }
  return grad;
}

at::Tensor ShardedModel::backward_inputs(UnitRange units, nn::Tape& tape, at::Tensor grad) {
  for (int unit = units.end - 1; unit >= units.begin; --unit) {
    grad = backward_unit(unit, units, tape, grad, nn::WeightGradients::kDeferred);
  }
  return grad;
}

void ShardedModel::backward_weights(UnitRange units, nn::Tape& tape, Reduce reduce) {
  for (int unit = units.end - 1; unit >= units.begin; --unit) {
    const auto traced = span("weight gradients", unit);
    open_gradients(unit);
    tape.run_deferred_weight_gradients();
    reduce_gradients(unit, reduce);
  }
}

void ShardedModel::reduce_gradients(int unit, Reduce reduce) {
  if (reduce == Reduce::kLater) return;
  for (ParamGroup* group : units_.at(unit).completed) {
    // One reduction is in flight at a time, which bounds the memory of whole gradients.
    if (reducing_ != nullptr) reducing_->finish_reduction();
    group->start_reduction(reduce == Reduce::kShardsAndReplicas);
    reducing_ = group;
  }
}

void ShardedModel::finish_gradients() {
  if (reducing_ != nullptr) std::exchange(reducing_, nullptr)->finish_reduction();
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
