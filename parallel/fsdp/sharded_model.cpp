#include "parallel/fsdp/sharded_model.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "device/span.h"
#include "diagnostics/error.h"
#include "parallel/fsdp/detail/replicated_buffers.h"

namespace meshtrain::parallel {
namespace {

/// The mesh of all ranks that run the same units. A parameter whose meshes left some of them out
/// would silently miss their gradients.
DeviceMesh stage_mesh(const nn::Model& model, const Layouts& layouts, const DeviceMesh& data_mesh,
                      int rank) {
  const auto mesh_of = [&](const nn::Parameter* parameter) {
    const ParameterLayout& layout = layouts.at(parameter);
    return layout.data_mesh.value_or(data_mesh).then(layout.spec.mesh());
  };
  const auto ranks_of = [&](const DeviceMesh& mesh) {
    std::vector<int> ranks = mesh.ranks_with(rank);
    std::ranges::sort(ranks);
    return ranks;
  };
  const std::vector<nn::Parameter*> all = model.parameters();
  if (all.empty()) throw Error("the model has no parameters");
  const auto on_default_mesh =
      std::ranges::find_if(all, [&](auto* one) { return !layouts.at(one).data_mesh; });
  const DeviceMesh stage = mesh_of(on_default_mesh == all.end() ? all.front() : *on_default_mesh);
  const std::vector<int> ranks = ranks_of(stage);
  for (const nn::Parameter* parameter : all) {
    if (!layouts.at(parameter).data_mesh) continue;
    const std::vector<int> holders = ranks_of(mesh_of(parameter));
    if (holders == ranks && std::ranges::includes(holders, ranks_of(data_mesh))) continue;
    throw Error("the plan puts ", parameter->name(), " on the mesh ", mesh_of(parameter),
                ", which is not the ranks that run its unit. Give each axis but pp a role");
  }
  return stage;
}

std::vector<nn::Buffer*> buffers_of(const nn::Model& model, const std::vector<UnitRange>& stages) {
  std::vector<nn::Buffer*> buffers;
  for (const UnitRange& stage : stages) {
    for (int unit = stage.begin; unit < stage.end; ++unit) {
      std::ranges::copy(model.unit(unit).buffers(), std::back_inserter(buffers));
    }
  }
  return buffers;
}

device::Span span_of_unit(const nn::Model& model, int unit, const char* work) {
  return device::Span("unit", model.label_of(unit), " ", work);
}

}  // namespace

ShardedModel::ShardedModel(nn::Model& model, const Layouts& layouts, World& world,
                           const DeviceMesh& data_mesh, const std::vector<UnitRange>& stages,
                           const FsdpOptions& options)
    : model_(&model),
      buffers_(std::make_shared<ReplicatedBuffers>(
          buffers_of(model, stages), world, stage_mesh(model, layouts, data_mesh, world.rank()),
          options.compute.device())),
      order_(
          model, stages, options,
          [&, by_default =
                  DataParallel(world, data_mesh)](const std::vector<nn::Parameter*>& members) {
            const std::optional<DeviceMesh>& custom = layouts.at(members.front()).data_mesh;
            groups_.push_back(std::make_unique<ParamGroup>(
                members, layouts, custom ? DataParallel(world, *custom) : by_default,
                options.compute));
            std::ranges::copy(groups_.back()->parameters(), std::back_inserter(parameters_));
            return groups_.back().get();
          },
          layouts) {
  connect_partial_gradients(layouts, world);
}

void ShardedModel::connect_partial_gradients(const Layouts& layouts, World& world) {
  for (const ShardedParameter& sharded : parameters_) {
    if (!sharded.partial_gradient || sharded.parameter->is_frozen()) continue;
    const DeviceMesh mesh = layouts.at(sharded.parameter).replicating_mesh();
    if (mesh.size() == 1) continue;
    const auto known = std::ranges::find(partial_, mesh, &PartialGradients::mesh);
    PartialGradients& partial = known != partial_.end()
                                    ? *known
                                    : partial_.emplace_back(PartialGradients{
                                          .mesh = mesh, .group = group_of(world, mesh, "tp")});
    partial.shards.push_back(sharded.gradient_sum.flatten());
  }
}

StateDict ShardedModel::state_dict() const {
  StateDict state = buffers_->state_dict();
  for (const ShardedParameter& sharded : parameters_) {
    state.emplace(sharded.parameter->name(), sharded.weight);
  }
  return state;
}

void ShardedModel::initialize(int64_t seed) {
  for (const ShardedParameter& sharded : parameters_) {
    sharded.parameter->fill_initial(sharded.weight.local(), sharded.weight.box().offset, seed);
  }
  buffers_->initialize(seed);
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
  buffers_->clear_statistics();
  past_the_head_.clear();
}

void ShardedModel::sum_statistics() { buffers_->sum_statistics(); }

void ShardedModel::update_buffers(int64_t tokens) { buffers_->update(tokens); }

at::Tensor ShardedModel::forward(UnitRange units, nn::Tape& tape, at::Tensor stream) {
  const std::vector<int64_t> buffer_versions = buffers_->versions();
  order_.forward(units, tape.wants_gradients() ? nn::Gradients::kOn : nn::Gradients::kOff,
                 [&](int unit) {
                   const auto traced = span_of_unit(*model_, unit, "forward");
                   stream = tape.forward(model_->unit(unit), stream, order_.keep_of(unit));
                 });
  buffers_->expect_versions(buffer_versions);
  if (tape.wants_gradients() && tape.loss().defined()) past_the_head_.insert(&tape);
  return stream;
}

void ShardedModel::begin_backward(UnitRange units, const nn::Tape& tape) {
  if (units.end < model_->unit_count() || !tape.loss().defined()) return;
  if (past_the_head_.erase(&tape) > 0) return;
  throw Error("the gradients were cleared between forward and backward, which drops the head's. ",
              "Call clear_gradients before forward");
}

at::Tensor ShardedModel::backward_unit(int unit, nn::Tape& tape, const at::Tensor& grad,
                                       nn::WeightGradients when) {
  const auto traced = span_of_unit(*model_, unit, "backward");
  return tape.backward(grad, when);
}

at::Tensor ShardedModel::backward(UnitRange units, nn::Tape& tape, at::Tensor grad, Reduce reduce) {
  begin_backward(units, tape);
  order_.backward(units, reduce, [&](int unit) {
    grad = backward_unit(unit, tape, grad, nn::WeightGradients::kNow);
  });
  return grad;
}

at::Tensor ShardedModel::backward_inputs(UnitRange units, nn::Tape& tape, at::Tensor grad) {
  begin_backward(units, tape);
  order_.backward_inputs(units, [&](int unit) {
    grad = backward_unit(unit, tape, grad, nn::WeightGradients::kDeferred);
  });
  return grad;
}

void ShardedModel::backward_weights(UnitRange units, nn::Tape& tape, Reduce reduce) {
  order_.backward_weights(units, reduce, [&](int unit) {
    const auto traced = span_of_unit(*model_, unit, "weight gradients");
    tape.run_deferred_weight_gradients();
  });
}

void ShardedModel::finish_gradients() {
  order_.finish_reductions();
  for (const auto& group : groups_) group->finish_replica_sum();
  sum_partial_gradients();
}

void ShardedModel::round_gradients() {
  for (const auto& group : groups_) group->round_gradients();
}

// Partial gradients are mostly those of norm weights, so one all-reduce for each mesh sums their
// shards, once a step.
void ShardedModel::sum_partial_gradients() {
  for (const PartialGradients& partial : partial_) {
    const at::Tensor joined = at::cat(partial.shards);
    partial.group.all_reduce(joined)();
    int64_t offset = 0;
    for (const at::Tensor& shard : partial.shards) {
      shard.copy_(joined.narrow(0, offset, shard.numel()));
      offset += shard.numel();
    }
  }
}

}  // namespace meshtrain::parallel
