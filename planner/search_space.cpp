#include "planner/search_space.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

namespace meshtrain::planner {
namespace {

std::vector<int> divisors(int64_t number, int64_t most) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

/// Adds the layout with each `etp`, and with each `ep` that deals the experts out evenly.
void add_expert_degrees(job::Layout layout, int64_t experts, std::vector<job::Layout>& layouts) {
  for (const int etp : std::set{1, experts > 1 ? layout.tp : 1}) {
    layout.etp = etp;
    for (const int ep :
         divisors(std::gcd(experts, layout.fsdp * layout.cp * layout.tp / etp), experts)) {
      layout.ep = ep;
      layouts.push_back(layout);
    }
  }
}

}  // namespace

Pins Pins::of(const std::set<std::string>& keys) {
  job::SplitKeys split;
  return {.local_batch = keys.contains("training.local_batch_size"),
          .micro_batch = keys.contains("parallelism.pipeline_parallel_microbatch_size"),
          .schedule = keys.contains("parallelism.pipeline_parallel_schedule"),
          .recomputation = keys.contains("activation_checkpoint.mode") ||
                           keys.contains("activation_checkpoint.selective_ac_option"),
          .split = std::ranges::any_of(
              io::Keys::of(split), [&](const io::Key& key) { return keys.contains(key.name); })};
}

std::vector<job::Layout> layouts_of(int world_size, int64_t experts, const Machine& machine) {
  constexpr int kMostTensorRanks = 16;
  constexpr int kMostStages = 32;
  constexpr int kMostContextRanks = 8;
  std::vector<job::Layout> layouts;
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

std::vector<BatchSplit> batch_splits(const job::BatchSizes& batch, const job::MeshKeys& given,
                                     const job::Layout& layout, const Pins& pins) {
  constexpr int64_t kLargestLocalBatch = 512;
  const int64_t given_local_batch = given.local_batch_size;
  const bool is_free = batch.global == -1;
  std::vector<int64_t> globals{batch.global};
  for (const auto& [step, global] : batch.changes) globals.push_back(global);
  int64_t each = 0;
  for (const int64_t global : std::span(globals).subspan(is_free ? 1 : 0)) {
    if (global % layout.data_parallel() != 0) return {};
    each = std::gcd(each, global / layout.data_parallel());
  }
  std::vector<BatchSplit> all;
  const int64_t largest = pins.local_batch ? given_local_batch : kLargestLocalBatch;
  for (int64_t local = pins.local_batch ? largest : 1; local <= largest; ++local) {
    const bool is_common =
        local <= 8 || given_local_batch % local == 0 ||
        (std::has_single_bit(static_cast<uint64_t>(local)) && local * batch.seq_len <= 1 << 16);
    if (each % local != 0 || (is_free && !is_common)) continue;
    const int64_t accumulation_steps = is_free ? 1 : globals[0] / layout.data_parallel() / local;
    for (const int micro_batches : divisors(local, layout.pp > 1 ? local : 1))
      all.push_back({accumulation_steps, micro_batches, local / micro_batches});
  }
  if (pins.micro_batch && layout.pp > 1) {
    std::erase_if(all, [&](const BatchSplit& split) {
      return split.micro_batch != given.pipeline_parallel_microbatch_size;
    });
  } else {
    // Smaller micro-batches would give the idle stages work, and take no more memory.
    std::erase_if(all, [&](const BatchSplit& split) {
      return split.micro_batches < layout.pp && split.micro_batch > 1;
    });
  }
  return all;
}

}  // namespace meshtrain::planner
