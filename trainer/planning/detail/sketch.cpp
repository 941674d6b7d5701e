#include "trainer/planning/detail/sketch.h"

#include <algorithm>

#include "nn/mixture_of_experts.h"
#include "trainer/planning/detail/split_model.h"
#include "trainer/planning/detail/step_time.h"
#include "trainer/setup/registry.h"

namespace meshtrain::trainer {
namespace {

using parallel::ScheduleKind;

UnitCost cost_or_least(const Rehearsal& rehearsal, int unit, nn::Keep keep) {
  try {
    return rehearse(rehearsal, unit, keep);
  } catch (const std::exception&) {
    return least_cost(rehearsal, unit, keep);
  }
}

UnitPrice price_of(const Rehearsal& rehearsal, int index, const optim::Optimizer& optimizer,
                   bool on_gpu) {
  nn::Unit& unit = rehearsal.model->unit(index);
  const bool is_block = index > 0 && index + 1 < rehearsal.model->unit_count();
  UnitPrice price{.stream_bytes = static_cast<double>(stream_bytes(rehearsal, index))};
  price.by_keep.fill(cost_or_least(rehearsal, index, nn::Keep::kEverything));
  for (const nn::Keep keep : {nn::Keep::kCostlyOutputs, nn::Keep::kInput}) {
    if (is_block)
      price.by_keep.at(static_cast<size_t>(keep)) = cost_or_least(rehearsal, index, keep);
  }
  double trained = 0;
  double state = 0;
  for (const nn::Parameter* parameter : unit.parameters()) {
    // A tied weight counts with the embedding.
    if (index > 0 && std::ranges::count(rehearsal.model->unit(0).parameters(), parameter) > 0)
      continue;
    const parallel::ParameterLayout& layout = rehearsal.layouts->at(parameter);
    const bool is_expert = parameter->active_numel() < parameter->numel();
    const auto elements =
        static_cast<double>(is_expert ? parameter->numel() : layout.spec.box_of(0).numel());
    (is_expert ? price.expert_elements : price.elements) += elements;
    if (parameter->is_frozen()) continue;
    trained += elements;
    state += state_elements(&optimizer, *parameter, elements);
    const optim::WholeMatrixWork work = optimizer.whole_matrix_work(*parameter, on_gpu);
    price.matrix_flops += static_cast<double>(work.matrices) * work.flops_each;
  }
  const double all = std::max(1.0, price.elements + price.expert_elements);
  price.trained_share = trained / all;
  price.state_share = state / all;
  for (nn::MixtureOfExperts* layer : nn::expert_layers(unit))
    price.routed_bytes += price.stream_bytes * static_cast<double>(layer->router().rule().top_k);
  return price;
}

void add_pass(RankStep& step, const PassCost& cost) {
  for (size_t axis = 0; axis < step.sent.size(); ++axis) step.sent.at(axis) += cost.sent.at(axis);
  step.tp_bytes_in_pieces += cost.tp_bytes_in_pieces;
  step.product_flops += cost.product_flops;
  step.attention_flops += cost.attention_flops;
  step.written_bytes += static_cast<double>(cost.written_bytes);
}

}  // namespace

std::vector<UnitPrice> price_units(const Config& config, c10::ScalarType dtype) {
  const SplitModel split(config);
  const Rehearsal rehearsal = split.rehearsal(Batches::of_step(config, 0), dtype);
  const auto optimizer = make_optimizer(config.optimizer);
  std::vector<UnitPrice> prices;
  for (const int like : first_of_each_kind(rehearsal)) {
    prices.push_back(like < std::ssize(prices)
                         ? prices[like]
                         : price_of(rehearsal, like, *optimizer, config.job.device == "cuda"));
  }
  return prices;
}

Sketch::Sketch(const std::vector<UnitPrice>& prices, const parallel::PipelinePlan& pipeline,
               ScheduleKind schedule, const parallel::FsdpOptions& fsdp, const Layout& layout,
               const Machine& machine)
    : ranks_(layout.pp),
      schedule_(schedule),
      stages_(pipeline.schedule.stages()),
      reshard_(fsdp.reshard),
      layout_(layout),
      machine_(&machine),
      value_bytes_(static_cast<double>(c10::elementSize(machine.dtype))) {
  const int units = static_cast<int>(prices.size());
  const int kept_at_end = reshard_ == parallel::Reshard::kDefault ? 2 : 0;
  for (int stage = 0; stage < stages_; ++stage) {
    const auto [begin, end] = pipeline.stages[stage];
    Rank& rank = ranks_[pipeline.schedule.rank_of_stage[stage]];
    rank.kept_by_stage.emplace_back(stage, 0);
    for (int unit = begin; unit < end; ++unit) {
      const bool is_block = unit > 0 && unit + 1 < units;
      add_unit(rank, prices[unit], is_block ? fsdp.keep(unit - 1) : nn::Keep::kEverything,
               unit > 0 && unit < units - kept_at_end);
    }
    for (const int other : {stage - 1, stage + 1}) {
      if (other >= 0 && other < stages_ && &ranks_[pipeline.schedule.rank_of_stage[other]] != &rank)
        rank.of_sample.sent[kPp] += std::llround(prices[begin].stream_bytes);
    }
  }
}

void Sketch::add_unit(Rank& rank, const UnitPrice& price, nn::Keep keep, bool is_regathered) const {
  const UnitCost& cost = price.by_keep.at(static_cast<size_t>(keep));
  add_pass(rank.of_sample, cost.forward);
  add_pass(rank.of_sample, cost.backward);
  rank.kept_by_stage.back().second += static_cast<double>(cost.forward.kept_bytes);
  // A recomputation comes on top of what is kept, but after the later units have freed theirs.
  rank.transient_bytes -= static_cast<double>(cost.forward.kept_bytes);
  if (keep != nn::Keep::kEverything)
    rank.transient_bytes = static_cast<double>(cost.backward.peak_bytes);
  const int shards = layout_.fsdp * layout_.cp;
  const int stage_ranks = shards * layout_.tp;
  const int expert_ranks = layout_.ep * layout_.etp;
  // There and back in forward and in backward, and there again in a recomputation.
  rank.of_sample.sent[kEp] += std::llround((keep == nn::Keep::kInput ? 5 : 4) * price.routed_bytes *
                                           (layout_.ep - 1) / layout_.ep);
  rank.of_sample.optimizer_flops += price.matrix_flops / stage_ranks / layout_.ddp;
  for (const auto& [elements, degree] :
       {std::pair(price.elements, shards),
        {price.expert_elements / expert_ranks, stage_ranks / expert_ranks}}) {
    const double own = elements / degree;
    rank.of_sample.own_parameters += std::llround(own);
    rank.state_bytes +=
        own * ((4 * (1 + price.state_share)) + (value_bytes_ < 4 ? value_bytes_ : 0));
    rank.trained_own += price.trained_share * own;
    if (degree == 1 || elements == 0) continue;
    rank.gathered += elements;
    rank.received += elements - own;
    rank.regathered += is_regathered ? elements - own : 0;
    rank.trained_gathered += price.trained_share * elements;
    rank.trained_received += price.trained_share * (elements - own);
    rank.copied += is_regathered ? elements : 0;
    ++rank.units;
  }
}

// The last rank waits for the first micro-batch, and a micro-batch goes through every stage twice.
double Sketch::bubble(int64_t micro_batches) const {
  const int chunks = stages_ / layout_.pp;
  const auto busy = static_cast<double>(3 * micro_batches * chunks);
  const int each_way = schedule_ == ScheduleKind::kZeroBubbleV ? 2 : 3;
  const double idle = (schedule_ == ScheduleKind::kZeroBubbleV ? 1.0 : 3.0) * (layout_.pp - 1);
  const auto one_trip = static_cast<double>(each_way * (stages_ + micro_batches - 1));
  return 1 - (busy / std::max(busy + idle, one_trip));
}

double Sketch::least_bytes(int index, const BatchSplit& batch) const {
  const Rank& rank = ranks_[index];
  double kept = 0;
  bool holds_all = true;
  for (const auto& [stage, bytes] : rank.kept_by_stage) {
    int64_t held = stages_ - stage;
    if (schedule_ == ScheduleKind::kGPipe) held = batch.micro_batches;
    kept += bytes * static_cast<double>(std::min(held, batch.micro_batches));
    holds_all = holds_all && held >= batch.micro_batches;
  }
  const double activations =
      (kept + std::max(0.0, rank.transient_bytes)) * static_cast<double>(batch.micro_batch);
  const double shard_gradients = 4 * rank.trained_own;
  // Between its micro-batches a stage keeps the gradients whole. With few, a rank's stages take
  // turns.
  const bool all_are_open = batch.micro_batches > (stages_ > layout_.pp ? stages_ : 1);
  const double open = shard_gradients + (all_are_open ? 4 * rank.trained_gathered : 0);
  double beside_activations = batch.passes > 1 ? shard_gradients : 0;
  if (!holds_all && all_are_open) beside_activations = open;
  return rank.state_bytes +
         (reshard_ == parallel::Reshard::kNever ? value_bytes_ * rank.gathered : 0) +
         std::max(open, activations + beside_activations);
}

RankStep Sketch::step_of(const Rank& rank, const BatchSplit& batch) const {
  const int64_t forwards = batch.passes * batch.micro_batches;
  const int64_t samples = forwards * batch.micro_batch;
  RankStep step = rank.of_sample;
  for (int64_t& bytes : step.sent) bytes *= samples;
  step.tp_bytes_in_pieces *= samples;
  for (double* count : {&step.product_flops, &step.attention_flops, &step.written_bytes})
    *count *= static_cast<double>(samples);
  const bool keeps = reshard_ == parallel::Reshard::kNever;
  const auto gathers = static_cast<double>(keeps ? 1 : forwards);
  const auto passes = static_cast<double>(batch.passes);
  step.sent[kFsdp] =
      std::llround((value_bytes_ * gathers * (rank.received + (keeps ? 0 : rank.regathered))) +
                   (4 * passes * rank.trained_received));
  step.fsdp_bytes_copied =
      std::llround((rank.copied * value_bytes_ * gathers * (keeps ? 1 : 2)) +
                   (4 * passes * std::min(rank.copied, rank.trained_gathered)));
  step.fsdp_collectives = rank.units * ((keeps ? 1 : forwards) + batch.passes);
  step.sent[kDdp] =
      parallel::Traffic::of_all_reduce(std::llround(4 * rank.trained_own), layout_.ddp);
  return step;
}

std::optional<Sketch::Bound> Sketch::bound(const BatchSplit& batch) const {
  const auto groups_for = [](int degree, int groups) { return degree > 1 ? groups : 0; };
  const int groups = groups_for(layout_.world_size(), 1) +
                     groups_for(layout_.fsdp * layout_.cp, 2) + groups_for(layout_.ddp, 1) +
                     groups_for(layout_.cp, 1) + groups_for(layout_.tp, 1) +
                     groups_for(layout_.pp, stages_ == 2 ? 2 : 4) + groups_for(layout_.ep, 2);
  const double room = (kUsableShareOfMemory * machine_->memory_bytes) - machine_->runtime_bytes -
                      (groups * machine_->bytes_per_group);
  Bound worst;
  for (int rank = 0; rank < layout_.pp; ++rank) {
    const double bytes = least_bytes(rank, batch);
    if (bytes > room) return std::nullopt;
    const double seconds =
        seconds_of(step_of(ranks_[rank], batch), bubble(batch.micro_batches), layout_, *machine_);
    worst = {std::max(worst.seconds, seconds), std::max(worst.share_of_memory, bytes / room)};
  }
  return worst;
}

}  // namespace meshtrain::trainer
