#include "planner/step_time.h"

#include <algorithm>

namespace meshtrain::planner {
namespace {

/// The GEMMs of forward and of the input gradients can hide tensor-parallel traffic. Those of the
/// weight gradients have none beside them.
constexpr double kShareOfGemmsBesideTp = 2.0 / 3;

/// The rate at which a rank sends in a group of `size` ranks that lie `stride` apart. A ring
/// through several ranks of a machine can use the network ports of them all.
double rate_in_group(const Machine& machine, int size, int stride) {
  if (int64_t{size} * stride <= machine.ranks_per_machine) return machine.link_rate;
  return std::min(machine.link_rate,
                  machine.network_rate * std::max(1, machine.ranks_per_machine / stride));
}

/// An optimizer's work on whole matrices, such as Muon's, with their gather and scatter.
double whole_matrix_seconds(const RankStep& rank, const job::Layout& layout,
                            const Machine& machine) {
  const int shards = layout.fsdp * layout.cp * layout.tp;
  const auto bytes = static_cast<double>(rank.optimizer_bytes);
  const double sending =
      (2 * bytes / layout.ddp * (shards - 1) / shards / rate_in_group(machine, shards, 1)) +
      (2 * bytes * (layout.ddp - 1) / layout.ddp / rate_in_group(machine, layout.ddp, shards));
  const double computing = rank.optimizer_flops / machine.product_flops;
  return machine.is_gpu ? std::max(computing, sending) : computing + sending;
}

/// In an all-to-all, unlike in a ring, a rank's bytes for other machines all go through its port.
double all_to_all_seconds(const RankStep& rank, const job::Layout& layout, const Machine& machine) {
  if (layout.ep == 1) return 0;
  const auto bytes = static_cast<double>(rank.sent[kEp]);
  const int near = std::clamp(machine.ranks_per_machine / layout.etp, 1, layout.ep);
  return std::max(bytes / machine.link_rate,
                  bytes * (layout.ep - near) / (layout.ep - 1) / machine.network_rate);
}

double computing_seconds(const RankStep& rank, const Machine& machine) {
  // A tensor is written once and read about twice. Causal attention skips half of its count.
  const double kernels = (rank.product_flops / machine.product_flops) +
                         (rank.attention_flops / 2 / machine.attention_flops) +
                         (3 * rank.written_bytes / machine.memory_rate);
  const double launching = rank.unit_passes * machine.pass_seconds;
  if (machine.is_gpu) return std::max(kernels, launching);
  // A micro-batch packs each weight for forward and for backward, and adds to its gradient.
  constexpr double kBytesForEachWeight = 16;
  return kernels + launching +
         (kBytesForEachWeight * rank.weights_multiplied / machine.memory_rate);
}

double timed_speed(const job::Layout& layout, const Machine& machine) {
  const auto timed = machine.speed_by_layout.find(layout);
  return timed != machine.speed_by_layout.end() ? timed->second : machine.speed.value_or(1);
}

}  // namespace

double seconds_of(const RankStep& rank, double bubble, const job::Layout& layout,
                  const Machine& machine) {
  const auto sending = [&](report::AxisIndex axis, int size, int stride) {
    return static_cast<double>(rank.sent.at(axis)) / rate_in_group(machine, size, stride);
  };
  const double computing = computing_seconds(rank, machine);
  const int shards = layout.fsdp * layout.cp;
  // Async tensor parallelism sends behind the GEMMs, on all their pieces but one.
  const double hidden =
      std::min(static_cast<double>(rank.tp_bytes_in_pieces) / rate_in_group(machine, layout.tp, 1),
               rank.product_flops / machine.product_flops * kShareOfGemmsBesideTp *
                   (layout.tp - 1) / layout.tp);
  const double in_line = computing + sending(kTp, layout.tp, 1) - (machine.is_gpu ? hidden : 0) +
                         sending(kCp, layout.cp, layout.tp) +
                         all_to_all_seconds(rank, layout, machine);
  const double beside =
      (2 * static_cast<double>(rank.fsdp_bytes_copied) / machine.memory_rate) +
      sending(kFsdp, shards, layout.tp) + sending(kDdp, layout.ddp, shards * layout.tp) +
      sending(kPp, layout.pp, layout.world_size() / layout.pp) +
      (static_cast<double>(rank.fsdp_collectives) * (shards - 1) * machine.hop_seconds);
  // A CPU sends with the cores that compute. On a GPU, a little of what overlaps always shows.
  const double busy = in_line / (1 - bubble);
  const double overlapped =
      machine.is_gpu ? std::max(busy, beside) + (0.1 * std::min(busy, beside)) : busy + beside;
  constexpr double kOptimizerBytesEach = 34;
  const double updating =
      whole_matrix_seconds(rank, layout, machine) +
      (kOptimizerBytesEach * static_cast<double>(rank.local_parameters) / machine.memory_rate);
  return (overlapped + updating) / timed_speed(layout, machine);
}

}  // namespace meshtrain::planner
