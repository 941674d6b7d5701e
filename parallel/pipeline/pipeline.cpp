#include "parallel/pipeline/pipeline.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "device/span.h"
#include "diagnostics/error.h"

namespace meshtrain::parallel {

using Kind = Action::Kind;

struct Pipeline::Pass {
  /// A stage's input, by the receive that would bring it. It lies here on the sender too, until it
  /// is sent, so a neighbour on the same rank needs no transfer.
  struct Parcel {
    at::Tensor tensor;
    Wait arrival;
  };

  at::Tensor take(const Action& receive) {
    const auto parcel = parcels.extract(receive);
    if (parcel.empty()) return {};
    if (parcel.mapped().arrival) parcel.mapped().arrival();
    return parcel.mapped().tensor;
  }

  void leave(const Action& receive, const at::Tensor& tensor) {
    if (tensor.defined()) parcels[receive] = {.tensor = tensor};
  }

  const std::vector<nn::MicroBatch>* batches;
  nn::Gradients gradients;
  Losses losses;
  std::map<std::pair<int, int>, nn::Tape> tapes;
  std::map<Action, Parcel> parcels;
  std::map<Action, Wait> sends;
};

std::vector<UnitRange> PipelinePlan::stages_of(int pipeline_rank) const {
  std::vector<UnitRange> own;
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    if (schedule.rank_of_stage[stage] == pipeline_rank) own.push_back(stages[stage]);
  }
  return own;
}

// Every schedule takes a stage's micro-batches in order.
Reduce PipelinePlan::reduce_after(const Action& backward, bool last_pass_of_step) const {
  if (backward.micro_batch + 1 < schedule.micro_batches) return Reduce::kLater;
  return last_pass_of_step ? Reduce::kShardsAndReplicas : Reduce::kShards;
}

std::map<std::string, std::set<int>> PipelinePlan::holders(const nn::Model& model) const {
  std::map<std::string, std::set<int>> ranks;
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    for (int unit = stages[stage].begin; unit < stages[stage].end; ++unit) {
      for (const nn::Parameter* parameter : model.unit(unit).parameters()) {
        ranks[parameter->name()].insert(schedule.rank_of_stage[stage]);
      }
    }
  }
  return ranks;
}

Pipeline::Pipeline(PipelinePlan plan, const nn::Model& model, ShardedModel& sharded, World& world,
                   const DeviceMesh& mesh, int token_parts)
    : plan_(std::move(plan)),
      model_(&model),
      sharded_(&sharded),
      rank_(mesh.index_of(world.rank())),
      token_parts_(token_parts) {
  const std::vector<int> ranks = mesh.ranks_with(world.rank());
  connect_channels(world, ranks);
  connect_tied_weights(model, world, ranks);
}

// Connecting blocks, so all ranks go through the channels in one order.
void Pipeline::connect_channels(World& world, const std::vector<int>& ranks) {
  for (int stage = 0; stage + 1 < plan_.schedule.stages(); ++stage) {
    const int early = plan_.schedule.rank_of_stage[stage];
    const int late = plan_.schedule.rank_of_stage[stage + 1];
    if (early == late || (early != rank_ && late != rank_)) continue;
    channels_[{early, late, false}] = world.group({ranks[early], ranks[late]}, "pp activations");
    channels_[{late, early, true}] = world.group({ranks[late], ranks[early]}, "pp gradients");
  }
}

void Pipeline::connect_tied_weights(const nn::Model& model, World& world,
                                    const std::vector<int>& ranks) {
  for (const auto& [name, holders] : plan_.holders(model)) {
    if (holders.size() == 1 || !holders.contains(rank_)) continue;
    std::vector<int> sharing;
    for (const int holder : holders) sharing.push_back(ranks[holder]);
    const ShardedParameter& own =
        *std::ranges::find(sharded_->parameters(), name,
                           [](const auto& sharded) { return sharded.parameter->name(); });
    if (sharing.front() != world.rank()) mirrors_.insert(own.parameter);
    if (own.parameter->is_frozen()) continue;
    tied_gradients_.emplace_back(own.gradient_sum, world.group(sharing, "pp tied weights"));
  }
}

Losses Pipeline::forward_backward(const std::vector<nn::MicroBatch>& batches,
                                  bool last_pass_of_step) {
  return run(plan_.schedule, batches, nn::Gradients::kOn, last_pass_of_step);
}

at::Tensor Pipeline::evaluate(const std::vector<nn::MicroBatch>& batches) {
  return run(forward_schedule(plan_.schedule, static_cast<int>(batches.size())), batches,
             nn::Gradients::kOff, /*last_pass_of_step=*/false)
      .cross_entropy;
}

Losses Pipeline::run(const Schedule& schedule, const std::vector<nn::MicroBatch>& batches,
                     nn::Gradients gradients, bool last_pass_of_step) {
  TORCH_CHECK(std::ssize(batches) == schedule.micro_batches);
  Pass pass = begin_pass(batches, gradients);
  for (const Action& action : schedule.actions[rank_]) {
    const device::Span span("pipeline", action);
    if (action.computes()) {
      compute(action, pass, plan_.reduce_after(action, last_pass_of_step));
    } else {
      transfer(action, pass);
    }
  }
  for (const auto& [action, wait] : pass.sends) wait();
  return pass.losses;
}

Pipeline::Pass Pipeline::begin_pass(const std::vector<nn::MicroBatch>& batches,
                                    nn::Gradients gradients) const {
  return {.batches = &batches,
          .gradients = gradients,
          .losses = {.cross_entropy = at::zeros({}, sharded_->compute().dtype(at::kDouble))}};
}

int Pipeline::unit_before(const Action& receive) const {
  const UnitRange units = plan_.stages[receive.stage];
  return (receive.moves_gradient() ? units.end : units.begin) - 1;
}

Shape Pipeline::stream_shape(const Action& receive, const nn::MicroBatch& batch) const {
  return {batch.tokens.numel() / token_parts_, model_->width_after(unit_before(receive))};
}

at::Tensor Pipeline::empty_stream(const Action& receive, const nn::MicroBatch& batch) const {
  return at::empty(stream_shape(receive, batch), sharded_->compute());
}

void Pipeline::warm_up(const nn::MicroBatch& batch, nn::Gradients gradients) {
  const auto purpose =
      batch.probe == nullptr ? std::nullopt : std::optional(batch.probe->purpose());
  if (channels_.empty() || plan_.schedule.warm_up.empty() ||
      !warmed_up_.emplace(batch.tokens.sizes().vec(), gradients, purpose).second)
    return;
  const bool trains = gradients == nn::Gradients::kOn;
  const Schedule schedule = trains ? plan_.schedule : forward_schedule(plan_.schedule, 1);
  std::vector batches{batch};
  // A probe launches kernels of its own, but must not count what the warm-up computes.
  std::optional<nn::Probe> unread;
  if (purpose) batches.front().probe = &unread.emplace(*purpose);
  // A resumed run warms up at another step, and must still draw the same dropout masks.
  const nn::RandomState random(sharded_->compute().device());
  // Writing a gradient, adding to it, and adding to its shard each have kernels of their own.
  for (const Reduce reduce : {Reduce::kLater, Reduce::kShards, Reduce::kShardsAndReplicas}) {
    Pass pass = begin_pass(batches, gradients);
    for (const Action& action : schedule.warm_up.at(rank_)) {
      const bool forward = action.kind == Kind::kForward;
      if (action.stage != (forward ? 0 : schedule.stages() - 1)) {
        const Action receive{forward ? Kind::kReceiveActivation : Kind::kReceiveGradient,
                             action.stage, 0};
        // Tokens that were all alike would all go to one rank's experts, which might not fit.
        pass.leave(receive, empty_stream(receive, batch).normal_());
      }
      compute(action, pass, reduce);
    }
    random.restore();
    if (!trains) return;
  }
  sharded_->finish_gradients();
  sharded_->clear_gradients();
  sharded_->weights_stepped();
}

void Pipeline::compute(const Action& action, Pass& pass, Reduce reduce) {
  const auto [kind, stage, batch] = action;
  const UnitRange units = plan_.stages[stage];
  nn::Tape& tape =
      pass.tapes.try_emplace({stage, batch}, pass.batches->at(batch), pass.gradients).first->second;
  if (kind == Kind::kForward) {
    const at::Tensor input = pass.take({Kind::kReceiveActivation, stage, batch});
    pass.leave({Kind::kReceiveActivation, stage + 1, batch}, sharded_->forward(units, tape, input));
    if (tape.loss().defined()) pass.losses.cross_entropy.add_(tape.loss());
    for (const auto& [field, sum] : tape.loss_terms()) nn::add_to(pass.losses.terms, field, sum);
    return;
  }
  if (kind == Kind::kBackwardWeights) {
    sharded_->backward_weights(units, tape, reduce);
    return;
  }
  const at::Tensor grad = pass.take({Kind::kReceiveGradient, stage, batch});
  // The gradient has come back, so the activation has arrived and its memory can go.
  if (const auto sent = pass.sends.extract({Kind::kSendActivation, stage, batch})) sent.mapped()();
  pass.leave({Kind::kReceiveGradient, stage - 1, batch},
             kind == Kind::kBackward ? sharded_->backward(units, tape, grad, reduce)
                                     : sharded_->backward_inputs(units, tape, grad));
}

void Pipeline::transfer(const Action& action, Pass& pass) {
  const int other = plan_.schedule.rank_of_stage[action.counterpart().stage];
  const nn::MicroBatch& batch = pass.batches->at(action.micro_batch);
  if (action.sends()) {
    const Action receive = action.counterpart();
    const at::Tensor tensor = pass.take(receive).contiguous();
    // The receiver cannot tell: it would take other bytes for what it expects.
    if (const Shape expected = stream_shape(receive, batch);
        tensor.sizes() != expected || tensor.dtype() != sharded_->compute().dtype()) {
      throw Error(model_->label_of(unit_before(receive)), " ends a pipeline stage with ",
                  tensor.sizes(), " in ", tensor.dtype(), ", but the next expects [",
                  join(expected), "] in ", sharded_->compute().dtype(),
                  ". Return the compute dtype, and declare ",
                  "another width with Unit::output_width");
    }
    pass.sends[action] = channels_.at({rank_, other, action.moves_gradient()})
                             .exchange({{.tensor = tensor, .peer = 1}}, {});
    return;
  }
  const at::Tensor tensor = empty_stream(action, batch);
  pass.parcels[action] = {.tensor = tensor,
                          .arrival = channels_.at({other, rank_, action.moves_gradient()})
                                         .exchange({}, {{.tensor = tensor, .peer = 0}})};
}

void Pipeline::finish_gradients() {
  sharded_->finish_gradients();
  for (const auto& [gradient, group] : tied_gradients_) group.all_reduce(gradient)();
}

}  // namespace meshtrain::parallel
