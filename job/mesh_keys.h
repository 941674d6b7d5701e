#pragma once

#include "io/keys.h"
#include "job/split_keys.h"
#include "parallel/context/context_parallel.h"
#include "parallel/pipeline/schedule.h"

namespace meshtrain::job {

enum class ReshardPolicy : uint8_t { kDefault, kAlways, kNever };
enum class Recompute : uint8_t { kSelective, kFull, kNone };

/// How a step is laid out over the ranks and in their memory. None of it changes the result.
struct MeshKeys {
  /// Returns the samples of one forward pass.
  [[nodiscard]] int64_t micro_batch() const {
    return pipeline_parallel_degree > 1 ? pipeline_parallel_microbatch_size : local_batch_size;
  }

  void declare(io::Keys& keys) {
    keys.bind("training.local_batch_size", local_batch_size, io::count(),
              "The samples of a data-parallel rank in one gradient-accumulation step");
    keys.bind("validation.local_batch_size", validation_batch_size, io::count(),
              "The samples that a data-parallel rank takes at a time");
    keys.bind("parallelism.data_parallel_replicate_degree", data_parallel_replicate_degree,
              io::count(), "ddp: copies of the model");
    keys.bind("parallelism.data_parallel_shard_degree", data_parallel_shard_degree,
              io::count_or_auto(),
              "fsdp: the ranks that a copy is sharded over. -1 takes the ranks that are left");
    keys.bind_enum("parallelism.fsdp_reshard_after_forward", fsdp_reshard_after_forward,
                   {{"default", ReshardPolicy::kDefault},
                    {"always", ReshardPolicy::kAlways},
                    {"never", ReshardPolicy::kNever}},
                   "When all-gathered weights are freed");
    keys.bind("parallelism.fsdp_prefetch", fsdp_prefetch, io::any(),
              "All-gather the next unit's weights while this one runs");
    keys.bind("parallelism.tensor_parallel_degree", tensor_parallel_degree, io::count(),
              "tp: the ranks that split each matrix");
    keys.bind("parallelism.disable_loss_parallel", disable_loss_parallel, io::any(),
              "All-gather the logits, instead of computing the loss on each rank's part of the "
              "vocabulary");
    keys.bind("parallelism.pipeline_parallel_degree", pipeline_parallel_degree, io::count(),
              "pp: the ranks that split the layers");
    keys.bind_enum("parallelism.pipeline_parallel_schedule", pipeline_parallel_schedule,
                   {{"GPipe", parallel::ScheduleKind::kGPipe},
                    {"1F1B", parallel::ScheduleKind::k1F1B},
                    {"Interleaved1F1B", parallel::ScheduleKind::kInterleaved1F1B},
                    {"ZBVZeroBubble", parallel::ScheduleKind::kZeroBubbleV}},
                   "The pipeline schedule");
    keys.bind("parallelism.pipeline_parallel_microbatch_size", pipeline_parallel_microbatch_size,
              io::count(), "The samples of a pipeline's micro-batch");
    split.declare(keys);
    keys.bind("parallelism.context_parallel_degree", context_parallel_degree, io::count(),
              "cp: the ranks that split each sample");
    keys.bind_enum("parallelism.context_parallel_rotate_method", context_parallel_rotate_method,
                   {{"allgather", parallel::ContextMethod::kAllGather},
                    {"alltoall", parallel::ContextMethod::kRing}},
                   "All-gather the keys and values, or pass them round a ring (ring attention)");
    keys.bind("parallelism.enable_async_tensor_parallel", enable_async_tensor_parallel, io::any(),
              "Send tp's all-gathers and reduce-scatters in pieces, overlapped with the GEMMs that "
              "use them");
    keys.bind("parallelism.expert_parallel_degree", expert_parallel_degree, io::count(),
              "ep: the ranks that each layer's experts are dealt out to. It adds no ranks, and "
              "must divide fsdp x cp x tp / etp");
    keys.bind(
        "parallelism.expert_tensor_parallel_degree", expert_tensor_parallel_degree, io::count(),
        "etp: the ranks that split each routed expert's matrices; 1, or tensor_parallel_degree");
    keys.bind_enum("activation_checkpoint.mode", recompute,
                   {{"selective", Recompute::kSelective},
                    {"full", Recompute::kFull},
                    {"none", Recompute::kNone}},
                   "Which blocks use activation checkpointing, and so are recomputed in backward");
    keys.bind(
        "activation_checkpoint.selective_ac_option", selective_ac_option, io::nonempty(),
        "N recomputes every Nth block; op recomputes all but the GEMMs and attention of each");
  }

  int64_t local_batch_size = 8;
  int64_t validation_batch_size = 8;
  int64_t data_parallel_replicate_degree = 1;
  int64_t data_parallel_shard_degree = -1;
  ReshardPolicy fsdp_reshard_after_forward = ReshardPolicy::kDefault;
  bool fsdp_prefetch = true;
  int64_t tensor_parallel_degree = 1;
  bool disable_loss_parallel = false;
  int64_t pipeline_parallel_degree = 1;
  parallel::ScheduleKind pipeline_parallel_schedule = parallel::ScheduleKind::k1F1B;
  int64_t pipeline_parallel_microbatch_size = 1;
  SplitKeys split;
  int64_t context_parallel_degree = 1;
  parallel::ContextMethod context_parallel_rotate_method = parallel::ContextMethod::kAllGather;
  bool enable_async_tensor_parallel = false;
  int64_t expert_parallel_degree = 1;
  int64_t expert_tensor_parallel_degree = 1;
  Recompute recompute = Recompute::kSelective;
  std::string selective_ac_option = "2";
};

}  // namespace meshtrain::job
