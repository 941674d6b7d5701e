// Branch and bound over the layouts, schedules, batches and kinds of activation checkpointing.

#include "planner/search.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "diagnostics/error.h"
#include "job/pipeline_plan.h"
#include "nn/mixture_of_experts.h"
#include "trainer/parallel_model.h"

namespace meshtrain::planner {
namespace {

using job::Recompute;

struct Recomputation {
  // What is unset here stays as the user gave it.
  std::optional<Recompute> mode;
  const char* option = nullptr;
};
constexpr std::array<Recomputation, 4> kRecomputations{{{Recompute::kNone, nullptr},
                                                        {Recompute::kSelective, "2"},
                                                        {Recompute::kSelective, "op"},
                                                        {Recompute::kFull, nullptr}}};
constexpr std::array kSchedules{
    parallel::ScheduleKind::k1F1B, parallel::ScheduleKind::kInterleaved1F1B,
    parallel::ScheduleKind::kZeroBubbleV, parallel::ScheduleKind::kGPipe};

struct Candidate {
  [[nodiscard]] job::MeshKeys applied_to(job::MeshKeys keys) const {
    layout.write_to(keys);
    keys.local_batch_size = batch.micro_batches * batch.micro_batch;
    keys.recompute = recomputation.mode.value_or(keys.recompute);
    if (recomputation.option != nullptr) keys.selective_ac_option = recomputation.option;
    if (layout.pp == 1) return keys;
    keys.pipeline_parallel_schedule = schedule;
    keys.pipeline_parallel_microbatch_size = batch.micro_batch;
    if (drops_split) keys.split = {};
    return keys;
  }

  job::Layout layout;
  parallel::ScheduleKind schedule = kSchedules[0];
  Recomputation recomputation = kRecomputations[0];
  BatchSplit batch{1, 1, 1};
  bool drops_split = false;
  double most_tokens_per_second = 0;
  double promise = 0;  ///< It orders the candidates, and is at most 1% below that speed.
  bool is_likely_to_fit = false;
  bool was_tried = false;
};

/// A candidate is estimated only if its bound is this many times the speed to beat.
constexpr double kWorthALook = 1.01;

class Search {
 public:
  Search(job::StepSpec spec, job::MeshKeys keys, job::BatchSizes batch, const Machine& machine,
         const Pins& pins, UnitCode code)
      : spec_(std::move(spec)),
        keys_(std::move(keys)),
        batch_(std::move(batch)),
        machine_(&machine),
        pins_(pins),
        code_(code),
        model_(trainer::build_transformed(spec_)) {
    spec_.compute.device = machine.device();
    job::check_modules_of_split(keys_, *model_);
  }

  [[nodiscard]] std::vector<job::Layout> layouts(int world_size) const {
    const std::vector<nn::MixtureOfExperts*> sparse = nn::expert_layers(*model_);
    const int64_t experts = sparse.empty() ? 1 : sparse.front()->router().rule().experts;
    return layouts_of(world_size, experts, *machine_);
  }

  /// Returns the candidates that may fit, the most promising first.
  std::vector<Candidate> bound_all(const std::vector<job::Layout>& layouts) {
    const auto float32_weights = static_cast<double>(4 * model_->parameter_count());
    std::vector<Candidate> all;
    for (const job::Layout& layout : layouts) {
      const std::vector<BatchSplit> splits = batch_splits(batch_, keys_, layout, pins_);
      if (splits.empty() ||
          float32_weights * layout.ddp / layout.world_size() > machine_->memory_bytes)
        continue;
      for (const parallel::ScheduleKind schedule : schedules_for(layout))
        add_candidates({.layout = layout, .schedule = schedule}, splits, all);
    }
    std::ranges::stable_sort(all, std::greater(), &Candidate::promise);
    return all;
  }

  /// Returns nothing if the mesh does not suit the sizes, or does not fit.
  [[nodiscard]] std::optional<Estimate> estimate(const job::MeshKeys& keys, int world_size) const {
    return unless_refused([&] {
      Estimate estimate = Estimate::of(spec_.on_mesh(keys, batch_, world_size), *machine_, code_);
      return estimate.fits ? std::optional(std::move(estimate)) : std::nullopt;
    });
  }

  /// Estimates the candidate, and returns its speed, or 0 if it cannot run.
  double try_out(const Candidate& candidate) {
    return note(estimate(candidate.applied_to(keys_), candidate.layout.world_size()));
  }

  /// Keeps the estimate if it is its layout's fastest. Returns as `try_out` does.
  double note(std::optional<Estimate> estimate) {
    if (!estimate) return 0;
    const double speed = estimate->tokens_per_second;
    const job::Layout layout = estimate->spec.mesh.layout;
    if (speed > best_speed(layout)) found_.insert_or_assign(layout, std::move(*estimate));
    return speed;
  }

  /// Returns 0 if no way to run the layout has been found.
  [[nodiscard]] double best_speed(const job::Layout& layout) const {
    const auto known = found_.find(layout);
    return known == found_.end() ? 0 : known->second.tokens_per_second;
  }
  [[nodiscard]] size_t layouts_found() const { return found_.size(); }

  [[nodiscard]] std::vector<Estimate> ranking() const {
    std::vector<Estimate> ranking;
    ranking.reserve(found_.size());
    for (const auto& [layout, estimate] : found_) ranking.push_back(estimate);
    std::ranges::stable_sort(ranking, std::greater(), &Estimate::tokens_per_second);
    return ranking;
  }

 private:
  /// Without that knowledge, a micro-batch may keep no more than the config has it keep.
  [[nodiscard]] bool knows_activations() const { return runs_units(code_, spec_); }

  [[nodiscard]] std::span<const parallel::ScheduleKind> schedules_for(
      const job::Layout& layout) const {
    if (layout.pp == 1) return std::span(kSchedules).first(1);
    if (pins_.schedule) return {&keys_.pipeline_parallel_schedule, 1};
    return kSchedules;
  }

  [[nodiscard]] std::span<const Recomputation> recomputations() const {
    static constexpr Recomputation kAsGiven;
    if (pins_.recomputation || !knows_activations()) return {&kAsGiven, 1};
    return kRecomputations;
  }

  void add_candidates(Candidate candidate, const std::vector<BatchSplit>& splits,
                      std::vector<Candidate>& all) {
    candidate.drops_split =
        !pins_.split && job::misfit_of_split(candidate.applied_to(keys_), *model_).has_value();
    const parallel::PipelinePlan& pipeline = pipeline_for(candidate);
    if (pipeline.stages.empty()) return;
    const std::vector<SampleCost>& costs = costs_for(candidate.layout);
    if (costs.empty()) return;
    const int64_t given_micro_batch =
        candidate.layout.pp > 1 ? keys_.pipeline_parallel_microbatch_size : keys_.local_batch_size;
    for (const Recomputation& recomputation : recomputations()) {
      candidate.recomputation = recomputation;
      const CostBound least(costs, pipeline, candidate.schedule,
                            job::fsdp_options(candidate.applied_to(keys_)), candidate.layout,
                            *machine_);
      for (const BatchSplit& split : splits) {
        if (!knows_activations() && split.micro_batch > given_micro_batch) continue;
        const std::optional<CostBound::Bound> bound = least.bound(split);
        if (!bound) continue;
        const int64_t samples = split.accumulation_steps * split.micro_batches * split.micro_batch *
                                candidate.layout.data_parallel();
        Candidate& added = all.emplace_back(candidate);
        added.batch = split;
        added.is_likely_to_fit = bound->share_of_memory < 0.85;
        added.most_tokens_per_second = static_cast<double>(samples * batch_.seq_len) /
                                       bound->seconds / candidate.layout.world_size();
        // Of candidates that are about equally fast, the nearest to the config comes first.
        constexpr double kGainForEachDoubling = 0.001;
        const double doublings = std::abs(std::log2(static_cast<double>(split.micro_batch) /
                                                    static_cast<double>(given_micro_batch)));
        added.promise =
            added.most_tokens_per_second * (1 - (kGainForEachDoubling * std::min(doublings, 10.0)));
      }
    }
  }

  /// Returns no costs if the model does not allow the layout's `tp` and `cp`.
  const std::vector<SampleCost>& costs_for(const job::Layout& layout) {
    const auto [entry, is_new] = costs_.try_emplace({layout.tp, layout.cp, layout.etp});
    if (!is_new) return entry->second;
    const Candidate one_group{.layout = {.cp = layout.cp, .tp = layout.tp, .etp = layout.etp}};
    const job::BatchSizes one_sample{
        .seq_len = batch_.seq_len, .global = 1, .validation_seq_len = batch_.validation_seq_len};
    const int ranks = one_group.layout.world_size();
    return entry->second = unless_refused([&] {
             return sample_costs(spec_.on_mesh(one_group.applied_to(keys_), one_sample, ranks),
                                 machine_->dtype, code_);
           });
  }

  /// Returns a plan without stages if the model has too few layers.
  const parallel::PipelinePlan& pipeline_for(const Candidate& candidate) {
    const auto [entry, is_new] = pipelines_.try_emplace({candidate.layout.pp, candidate.schedule});
    if (!is_new) return entry->second;
    return entry->second = unless_refused([&] {
             return job::plan_pipeline(candidate.applied_to(keys_), *model_, batch_.seq_len);
           });
  }

  job::StepSpec spec_;
  job::MeshKeys keys_;
  job::BatchSizes batch_;
  const Machine* machine_;
  Pins pins_;
  UnitCode code_;
  std::unique_ptr<nn::Model> model_;
  std::map<std::array<int, 3>, std::vector<SampleCost>> costs_;
  std::map<std::pair<int, parallel::ScheduleKind>, parallel::PipelinePlan> pipelines_;
  std::map<job::Layout, Estimate> found_;
};

/// Finds the fastest candidate, and one good way to run each of some other layouts. It removes the
/// candidates that it has tried.
void find_layouts(Search& search, std::vector<Candidate>& candidates, double best) {
  constexpr size_t kRanked = 10;
  constexpr int kMostTriesForTheRanking = 20;
  int tries_for_ranking = 0;
  for (Candidate& candidate : candidates) {
    if (candidate.most_tokens_per_second <= kWorthALook * best) {
      if (search.best_speed(candidate.layout) > 0 || !candidate.is_likely_to_fit) continue;
      if (search.layouts_found() >= kRanked || ++tries_for_ranking > kMostTriesForTheRanking) break;
    }
    best = std::max(best, search.try_out(candidate));
    candidate.was_tried = true;
  }
  std::erase_if(candidates, std::mem_fn(&Candidate::was_tried));
}

/// Looks for better ways to run the layouts that were found, since a measurement may rank them
/// otherwise than the estimate does.
void improve_layouts(Search& search, const std::vector<Candidate>& candidates) {
  constexpr int kMostTriesEach = 3;
  std::map<job::Layout, int> tries;
  for (const Candidate& candidate : candidates) {
    const double speed = search.best_speed(candidate.layout);
    if (speed > 0 && candidate.is_likely_to_fit &&
        candidate.most_tokens_per_second > kWorthALook * speed &&
        ++tries[candidate.layout] <= kMostTriesEach)
      search.try_out(candidate);
  }
}

/// Returns the keys with the settings that take the least memory.
job::MeshKeys leanest(job::MeshKeys keys, const Pins& pins) {
  if (!pins.micro_batch) keys.pipeline_parallel_microbatch_size = 1;
  if (!pins.local_batch) {
    keys.local_batch_size =
        keys.pipeline_parallel_degree > 1 ? keys.pipeline_parallel_microbatch_size : 1;
  }
  if (!pins.recomputation) keys.recompute = Recompute::kFull;
  return keys;
}

}  // namespace

std::vector<Estimate> search_layouts(const job::StepSpec& spec, const job::MeshKeys& keys,
                                     const job::BatchSizes& batch, int world_size,
                                     const Machine& machine, const Pins& pins, UnitCode code) {
  Search search(spec, keys, batch, machine, pins, code);
  // The given mesh may have settings that the search does not try.
  const double given = search.note(search.estimate(keys, world_size));
  std::vector<Candidate> candidates = search.bound_all(search.layouts(world_size));
  find_layouts(search, candidates, given);
  improve_layouts(search, candidates);
  return search.ranking();
}

std::vector<Estimate> search_at_any_batch(const job::StepSpec& spec, const job::MeshKeys& keys,
                                          job::BatchSizes batch, int world_size,
                                          const Machine& machine) {
  std::vector<Estimate> ranking = search_layouts(spec, keys, batch, world_size, machine);
  batch.global = -1;
  std::ranges::move(search_layouts(spec, keys, batch, world_size, machine),
                    std::back_inserter(ranking));
  std::ranges::stable_sort(ranking, std::greater(), &Estimate::tokens_per_second);
  std::vector<Estimate> best_of_each;
  std::set<job::Layout> seen;
  for (Estimate& estimate : ranking) {
    if (seen.insert(estimate.spec.mesh.layout).second) best_of_each.push_back(std::move(estimate));
  }
  return best_of_each;
}

Estimate tune_layout(const job::StepSpec& spec, const job::MeshKeys& keys,
                     const job::BatchSizes& batch, const Machine& machine, const Pins& pins) {
  const int world_size = job::fewest_ranks(keys);
  job::Layout layout = job::Layout::of(keys, world_size);
  if (!spec.model.has_experts) layout.ep = layout.etp = 1;
  Pins kept = pins;
  kept.split = pins.split || !job::misfit_of_split(keys, *spec.model.build());
  Search search(spec, keys, batch, machine, kept, UnitCode::kRunIfDeclared);
  for (const Candidate& candidate : search.bound_all({layout})) {
    if (candidate.most_tokens_per_second > kWorthALook * search.best_speed(layout))
      search.try_out(candidate);
  }
  if (search.layouts_found() > 0) return search.ranking().front();
  job::MeshKeys last_resort = leanest(keys, pins);
  if (!kept.split) last_resort.split = {};
  return Estimate::of(spec.on_mesh(last_resort, batch, world_size), machine,
                      UnitCode::kRunIfDeclared);
}

}  // namespace meshtrain::planner
