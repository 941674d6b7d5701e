// Branch and bound over the layouts, schedules, batches and kinds of activation checkpointing.

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "diagnostics/error.h"
#include "nn/mixture_of_experts.h"
#include "trainer/planning/detail/sketch.h"
#include "trainer/planning/estimate.h"
#include "trainer/setup/parallelize.h"
#include "trainer/setup/trained_model.h"

namespace meshtrain::trainer {
namespace {

struct Recomputation {
  const char* mode;
  const char* option;  ///< null keeps the config's
};
constexpr std::array<Recomputation, 4> kRecomputations{
    {{"none", nullptr}, {"selective", "2"}, {"selective", "op"}, {"full", nullptr}}};

struct NamedSchedule {
  const char* name;
  parallel::ScheduleKind kind;
};
constexpr std::array<NamedSchedule, 4> kSchedules{
    {{"1F1B", parallel::ScheduleKind::k1F1B},
     {"Interleaved1F1B", parallel::ScheduleKind::kInterleaved1F1B},
     {"ZBVZeroBubble", parallel::ScheduleKind::kZeroBubbleV},
     {"GPipe", parallel::ScheduleKind::kGPipe}}};

struct Candidate {
  void write_to(Config& config) const {
    layout.write_to(config);
    config.training.local_batch_size = batch.micro_batches * batch.micro_batch;
    config.activation_checkpoint.mode = recomputation.mode;
    if (recomputation.option != nullptr)
      config.activation_checkpoint.selective_ac_option = recomputation.option;
    if (layout.pp == 1) return;
    config.parallelism.pipeline_parallel_schedule = schedule.name;
    config.parallelism.pipeline_parallel_microbatch_size = batch.micro_batch;
  }

  Layout layout;
  NamedSchedule schedule = kSchedules[0];
  Recomputation recomputation = kRecomputations[0];
  BatchSplit batch{1, 1, 1};
  double most_tokens_per_second = 0;
  bool is_likely_to_fit = false;
};

std::vector<int> divisors(int64_t number, int64_t most) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

/// `ep` deals the experts out evenly.
void add_expert_degrees(Layout layout, int64_t experts, std::vector<Layout>& layouts) {
  for (const int etp : std::set{1, experts > 1 ? layout.tp : 1}) {
    layout.etp = etp;
    for (const int ep :
         divisors(std::gcd(experts, layout.fsdp * layout.cp * layout.tp / etp), experts)) {
      layout.ep = ep;
      layouts.push_back(layout);
    }
  }
}

/// Tensor parallelism across machines is slow, but may be all
/// that fits.
std::vector<Layout> layouts_of(int world_size, int64_t experts, const Machine& machine) {
  constexpr int kMostTensorRanks = 16;
  constexpr int kMostStages = 32;
  constexpr int kMostContextRanks = 8;
  std::vector<Layout> layouts;
  for (const int tp : divisors(world_size, std::max(kMostTensorRanks, machine.ranks_per_machine))) {
    for (const int pp : divisors(world_size / tp, kMostStages)) {
      for (const int cp : divisors(world_size / tp / pp, kMostContextRanks)) {
        const int rest = world_size / tp / pp / cp;
        for (const int ddp : divisors(rest, rest)) {
          add_expert_degrees({.pp = pp, .ddp = ddp, .fsdp = rest / ddp, .cp = cp, .tp = tp},
                             experts, layouts);
        }
      }
    }
  }
  return layouts;
}

/// Without a global batch, the local one may be up to 8, or a power of two with up to 64K tokens,
/// or divide the config's.
std::vector<BatchSplit> batch_splits(const Config::Training& training, const Layout& layout) {
  constexpr int64_t kLargestLocalBatch = 512;
  const bool is_free = training.global_batch_size == -1;
  std::vector<int64_t> globals{training.global_batch_size};
  for (const Config::Stage& stage : training.stages)
    globals.push_back(stage.global_batch_size.value_or(0));
  int64_t each = 0;
  for (const int64_t global : std::span(globals).subspan(is_free ? 1 : 0)) {
    if (global % layout.data_parallel() != 0) return {};
    each = std::gcd(each, global / layout.data_parallel());
  }
  std::vector<BatchSplit> all;
  for (int64_t local = 1; local <= kLargestLocalBatch; ++local) {
    const bool is_usual =
        local <= 8 || training.local_batch_size % local == 0 ||
        (std::has_single_bit(static_cast<uint64_t>(local)) && local * training.seq_len <= 1 << 16);
    if (each % local != 0 || (is_free && !is_usual)) continue;
    const int64_t passes = is_free ? 1 : globals[0] / layout.data_parallel() / local;
    for (const int micro_batches : divisors(local, layout.pp > 1 ? local : 1))
      all.push_back({passes, micro_batches, local / micro_batches});
  }
  return all;
}

class Search {
 public:
  Search(Config config, const Machine& machine)
      : config_(std::move(config)), machine_(&machine), model_(build_trained_model(config_)) {}

  /// Those that may fit, the most promising first.
  std::vector<Candidate> sketch_all(int world_size) {
    const std::vector<nn::MixtureOfExperts*> sparse = nn::expert_layers(*model_);
    const int64_t experts = sparse.empty() ? 1 : sparse.front()->router().rule().experts;
    const auto float32_weights = static_cast<double>(4 * model_->parameter_count());
    std::vector<Candidate> all;
    for (const Layout& layout : layouts_of(world_size, experts, *machine_)) {
      const std::vector<BatchSplit> splits = batch_splits(config_.training, layout);
      if (splits.empty() || float32_weights * layout.ddp / world_size > machine_->memory_bytes)
        continue;
      for (const NamedSchedule& schedule : std::span(kSchedules).first(layout.pp > 1 ? 4 : 1))
        sketch({.layout = layout, .schedule = schedule}, splits, all);
    }
    std::ranges::stable_sort(all, std::greater(), &Candidate::most_tokens_per_second);
    return all;
  }

  /// Returns nothing if it does not suit the sizes, or does not fit.
  [[nodiscard]] std::optional<Estimate> estimate(const Candidate& candidate) const {
    Config config = config_;
    candidate.write_to(config);
    return estimate(config, candidate.layout.world_size());
  }

  [[nodiscard]] std::optional<Estimate> estimate(Config config, int world_size) const {
    try {
      resolve_layout(config, world_size);
    } catch (const InputError&) {
      return std::nullopt;
    }
    Estimate estimate = Estimate::of(config, *machine_);
    return estimate.fits ? std::optional(std::move(estimate)) : std::nullopt;
  }

 private:
  void sketch(Candidate candidate, const std::vector<BatchSplit>& splits,
              std::vector<Candidate>& all) {
    const parallel::PipelinePlan& pipeline = pipeline_for(candidate);
    if (pipeline.stages.empty()) return;
    const std::vector<UnitPrice>& prices = prices_for(candidate.layout);
    if (prices.empty()) return;
    for (const Recomputation& recomputation : kRecomputations) {
      candidate.recomputation = recomputation;
      candidate.write_to(scratch_);
      const Sketch sketched(prices, pipeline, candidate.schedule.kind, fsdp_options(scratch_),
                            candidate.layout, *machine_);
      for (const BatchSplit& split : splits) {
        const std::optional<Sketch::Bound> bound = sketched.bound(split);
        if (!bound) continue;
        const int64_t samples = split.passes * split.micro_batches * split.micro_batch *
                                candidate.layout.data_parallel();
        Candidate& added = all.emplace_back(candidate);
        added.batch = split;
        added.is_likely_to_fit = bound->share_of_memory < 0.85;
        added.most_tokens_per_second = static_cast<double>(samples * config_.training.seq_len) /
                                       bound->seconds / candidate.layout.world_size();
      }
    }
  }

  /// Empty if the model's sizes do not allow the layout's `tp` and `cp`.
  const std::vector<UnitPrice>& prices_for(const Layout& layout) {
    const auto [entry, is_new] = prices_.try_emplace({layout.tp, layout.cp, layout.etp});
    if (!is_new) return entry->second;
    Config config = config_;
    const Candidate one_group{.layout = {.cp = layout.cp, .tp = layout.tp, .etp = layout.etp}};
    one_group.write_to(config);
    config.training.global_batch_size = 1;
    config.training.stages.clear();
    try {
      resolve_layout(config, one_group.layout.world_size());
    } catch (const InputError&) {
      return entry->second;
    }
    config.job.device = machine_->is_gpu ? "cuda" : "cpu";
    return entry->second = price_units(config, machine_->dtype);
  }

  /// Without stages if the model has too few layers.
  const parallel::PipelinePlan& pipeline_for(const Candidate& candidate) {
    const auto [entry, is_new] =
        pipelines_.try_emplace({candidate.layout.pp, candidate.schedule.kind});
    if (!is_new) return entry->second;
    candidate.write_to(scratch_);
    try {
      return entry->second = plan_pipeline(scratch_, *model_);
    } catch (const InputError&) {
      return entry->second;
    }
  }

  Config config_;
  Config scratch_ = config_;
  const Machine* machine_;
  std::unique_ptr<nn::Model> model_;
  std::map<std::array<int, 3>, std::vector<UnitPrice>> prices_;
  std::map<std::pair<int, parallel::ScheduleKind>, parallel::PipelinePlan> pipelines_;
};

}  // namespace

std::vector<Estimate> search_layouts(const Config& config, int world_size, const Machine& machine) {
  constexpr double kWorthALook = 1.01;
  constexpr size_t kRanked = 10;
  constexpr int kMostTriesForTheRanking = 20;
  Search search(config, machine);
  std::map<std::string, Estimate> by_layout;
  double best = 0;
  // It may have settings that the search does not try.
  if (std::optional<Estimate> given = search.estimate(config, world_size)) {
    best = given->tokens_per_second;
    by_layout.emplace(Layout::of(given->config).describe(), *given);
  }
  int tries_for_ranking = 0;
  for (const Candidate& candidate : search.sketch_all(world_size)) {
    const std::string layout = candidate.layout.describe();
    const auto known = by_layout.find(layout);
    if (candidate.most_tokens_per_second <= kWorthALook * best) {
      if (known != by_layout.end() || !candidate.is_likely_to_fit) continue;
      if (by_layout.size() >= kRanked || ++tries_for_ranking > kMostTriesForTheRanking) break;
    }
    std::optional<Estimate> estimate = search.estimate(candidate);
    if (!estimate) continue;
    best = std::max(best, estimate->tokens_per_second);
    if (known == by_layout.end() || estimate->tokens_per_second > known->second.tokens_per_second)
      by_layout.insert_or_assign(layout, std::move(*estimate));
  }
  std::vector<Estimate> ranking;
  ranking.reserve(by_layout.size());
  for (auto& [layout, estimate] : by_layout) ranking.push_back(std::move(estimate));
  std::ranges::stable_sort(ranking, std::greater(), &Estimate::tokens_per_second);
  return ranking;
}

}  // namespace meshtrain::trainer
