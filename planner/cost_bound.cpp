#include "planner/cost_bound.h"

#include <algorithm>

#include "nn/mixture_of_experts.h"
#include "planner/estimate.h"
#include "planner/step_time.h"
#include "trainer/micro_batches.h"

namespace meshtrain::planner {
namespace {

using parallel::ScheduleKind;

SampleCost sample_cost_of(MetaRun& run, int index, const optim::Optimizer& optimizer, bool on_gpu) {
  nn::Unit& unit = run.model->unit(index);
  const bool is_block = index > 0 && index + 1 < run.model->unit_count();
  SampleCost sample{.stream_bytes = static_cast<double>(run.stream_bytes(index))};
  sample.by_keep.fill(run.cost_of(index, nn::Keep::kEverything));
  for (const nn::Keep keep : {nn::Keep::kCostlyOutputs, nn::Keep::kInput}) {
    if (is_block) sample.by_keep.at(static_cast<size_t>(keep)) = run.cost_of(index, keep);
  }
  double trained = 0;
  double state = 0;
  for (const nn::Parameter* parameter : unit.parameters()) {
    // A tied weight counts with the embedding.
    if (index > 0 && std::ranges::count(run.model->unit(0).parameters(), parameter) > 0) continue;
    const parallel::ParameterLayout& layout = run.layouts.at(parameter);
    const bool is_expert = parameter->active_numel() < parameter->numel();
    const auto elements =
        static_cast<double>(is_expert ? parameter->numel() : layout.spec.box_of(0).numel());
    (is_expert ? sample.expert_elements : sample.elements) += elements;
    if (parameter->is_frozen()) continue;
    trained += elements;
    state += optimizer_state_bytes(optimizer, *parameter, elements);
    const optim::WholeMatrixWork work = optimizer.whole_matrix_work(*parameter, on_gpu);
    sample.matrix_flops += static_cast<double>(work.matrices) * work.flops_each;
  }
  const double all = std::max(1.0, sample.elements + sample.expert_elements);
  sample.trained_share = trained / all;
  sample.bytes_each =
      (state / all) + static_cast<double>(nn::default_storage(run.dtype).shard_bytes());
  for (nn::MixtureOfExperts* layer : nn::expert_layers(unit))
    sample.routed_bytes += sample.stream_bytes * static_cast<double>(layer->router().rule().top_k);
  return sample;
}

}  // namespace

std::vector<SampleCost> sample_costs(const job::StepSpec& spec, c10::ScalarType dtype,
                                     UnitCode code) {
  MetaRun run(spec, trainer::training_batch(spec, 0), dtype, code);
  const auto optimizer = spec.optimizer.make();
  const bool on_gpu = spec.compute.device == job::DeviceKind::kCuda;
  std::vector<SampleCost> costs;
  costs.reserve(run.first_of_kind.size());
  for (const int like : run.first_of_kind)
    costs.push_back(like < std::ssize(costs) ? costs[like]
                                             : sample_cost_of(run, like, *optimizer, on_gpu));
  return costs;
}

CostBound::CostBound(const std::vector<SampleCost>& costs, const parallel::PipelinePlan& pipeline,
                     ScheduleKind schedule, const parallel::FsdpOptions& fsdp,
                     const job::Layout& layout, const Machine& machine)
    : ranks_(layout.pp),
      schedule_(schedule),
      stages_(pipeline.schedule.stages()),
      reshard_(fsdp.reshard),
      layout_(layout),
      machine_(&machine),
      value_bytes_(static_cast<double>(c10::elementSize(machine.dtype))) {
  const int units = static_cast<int>(costs.size());
  const int kept_at_end = reshard_ == parallel::Reshard::kDefault ? 2 : 0;
  for (int stage = 0; stage < stages_; ++stage) {
    const auto [begin, end] = pipeline.stages[stage];
    Rank& rank = ranks_[pipeline.schedule.rank_of_stage[stage]];
    rank.kept_by_stage.emplace_back(stage, 0);
    for (int unit = begin; unit < end; ++unit) {
      const bool is_block = unit > 0 && unit + 1 < units;
      add_unit(rank, costs[unit], is_block ? fsdp.keep(unit - 1) : nn::Keep::kEverything,
               unit > 0 && unit < units - kept_at_end);
    }
    for (const int other : {stage - 1, stage + 1}) {
      if (other >= 0 && other < stages_ && &ranks_[pipeline.schedule.rank_of_stage[other]] != &rank)
        rank.of_sample.sent[kPp] += std::llround(costs[begin].stream_bytes);
    }
  }
}

void CostBound::add_unit(Rank& rank, const SampleCost& sample, nn::Keep keep,
                         bool is_regathered) const {
  const UnitCost& cost = sample.by_keep.at(static_cast<size_t>(keep));
  rank.of_sample.add(cost.forward);
  rank.of_sample.add(cost.backward);
  rank.kept_by_stage.back().second += static_cast<double>(cost.forward.kept_bytes);
  // A recomputation comes on top of what is kept, but after the later units have freed theirs.
  rank.transient_bytes -= static_cast<double>(cost.forward.kept_bytes);
  if (keep != nn::Keep::kEverything)
    rank.transient_bytes = static_cast<double>(cost.backward.peak_bytes);
  const int shards = layout_.fsdp * layout_.cp;
  const int stage_ranks = shards * layout_.tp;
  const int expert_ranks = layout_.ep * layout_.etp;
  // Tokens go to their experts and back in forward and in backward, and there again in a
  // recomputation.
  rank.of_sample.sent[kEp] += std::llround((keep == nn::Keep::kInput ? 5 : 4) *
                                           sample.routed_bytes * (layout_.ep - 1) / layout_.ep);
  rank.of_sample.optimizer_flops += sample.matrix_flops / stage_ranks / layout_.ddp;
  for (const auto& [elements, degree] :
       {std::pair(sample.elements, shards),
        {sample.expert_elements / expert_ranks, stage_ranks / expert_ranks}}) {
    const double local = elements / degree;
    rank.of_sample.local_parameters += std::llround(local);
    rank.state_bytes += local * sample.bytes_each;
    rank.trained_local += sample.trained_share * local;
    if (degree == 1 || elements == 0) continue;
    rank.gathered += elements;
    rank.received += elements - local;
    rank.regathered += is_regathered ? elements - local : 0;
    rank.trained_gathered += sample.trained_share * elements;
    rank.trained_received += sample.trained_share * (elements - local);
    rank.copied += is_regathered ? elements : 0;
    ++rank.units;
  }
}

// The last rank waits for the first micro-batch, and a micro-batch goes through every stage twice.
double CostBound::bubble(int64_t micro_batches) const {
  const int chunks = stages_ / layout_.pp;
  const auto busy = static_cast<double>(3 * micro_batches * chunks);
  const int each_way = schedule_ == ScheduleKind::kZeroBubbleV ? 2 : 3;
  const double idle = (schedule_ == ScheduleKind::kZeroBubbleV ? 1.0 : 3.0) * (layout_.pp - 1);
  const auto one_trip = static_cast<double>(each_way * (stages_ + micro_batches - 1));
  return 1 - (busy / std::max(busy + idle, one_trip));
}

double CostBound::least_bytes(int index, const BatchSplit& batch) const {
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
  const double shard_gradients = 4 * rank.trained_local;
  // Between its micro-batches a stage keeps its gradients unsharded. With few micro-batches, a
  // rank's stages take turns at that.
  const bool all_are_open = batch.micro_batches > (stages_ > layout_.pp ? stages_ : 1);
  const double open = shard_gradients + (all_are_open ? 4 * rank.trained_gathered : 0);
  double beside_activations = batch.accumulation_steps > 1 ? shard_gradients : 0;
  if (!holds_all && all_are_open) beside_activations = open;
  return rank.state_bytes +
         (reshard_ == parallel::Reshard::kNever ? value_bytes_ * rank.gathered : 0) +
         std::max(open, activations + beside_activations);
}

RankStep CostBound::step_of(const Rank& rank, const BatchSplit& batch) const {
  const int64_t forwards = batch.accumulation_steps * batch.micro_batches;
  RankStep step{.local_parameters = rank.of_sample.local_parameters,
                .optimizer_flops = rank.of_sample.optimizer_flops};
  step.add(rank.of_sample, forwards * batch.micro_batch);
  step.unit_passes = static_cast<double>(forwards) * rank.of_sample.unit_passes;
  step.weights_multiplied = static_cast<double>(forwards) * rank.of_sample.weights_multiplied;
  const bool keeps = reshard_ == parallel::Reshard::kNever;
  const auto gathers = static_cast<double>(keeps ? 1 : forwards);
  const auto accumulation_steps = static_cast<double>(batch.accumulation_steps);
  step.sent[kFsdp] =
      std::llround((value_bytes_ * gathers * (rank.received + (keeps ? 0 : rank.regathered))) +
                   (4 * accumulation_steps * rank.trained_received));
  step.fsdp_bytes_copied =
      std::llround((rank.copied * value_bytes_ * gathers * (keeps ? 1 : 2)) +
                   (4 * accumulation_steps * std::min(rank.copied, rank.trained_gathered)));
  step.fsdp_collectives = rank.units * ((keeps ? 1 : forwards) + batch.accumulation_steps);
  step.sent[kDdp] =
      parallel::Traffic::of_all_reduce(std::llround(4 * rank.trained_local), layout_.ddp);
  return step;
}

std::optional<CostBound::Bound> CostBound::bound(const BatchSplit& batch) const {
  const int groups = dense_groups(layout_, stages_) + groups_for(layout_.ep, 2);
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

}  // namespace meshtrain::planner
