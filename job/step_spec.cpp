#include "job/step_spec.h"

#include <charconv>
#include <numeric>

#include "diagnostics/error.h"
#include "job/pipeline_plan.h"
#include "parallel/pipeline/simulator.h"

namespace meshtrain::job {
namespace {

void check_sequence_and_heads(const models::ModelSpec& model, const Layout& layout, int64_t seq_len,
                              const char* key) {
  if (layout.cp > 1 && seq_len % (int64_t{2} * layout.cp) != 0) {
    throw InputError(key, " is ", seq_len,
                     "; with parallelism.context_parallel_degree = ", layout.cp,
                     " it must be a multiple of ", 2 * layout.cp);
  }
  if (!model.family->has_attention) {
    if (seq_len / layout.cp % layout.tp == 0) return;
    throw InputError("parallelism.tensor_parallel_degree is ", layout.tp, "; it must divide ", key,
                     layout.cp > 1 ? " / cp" : "", " = ", seq_len / layout.cp);
  }
  const int64_t heads = model.sizes.n_heads;
  const auto works = [&](int64_t tp) { return heads % tp == 0 && seq_len / layout.cp % tp == 0; };
  if (works(layout.tp)) return;
  std::vector<int64_t> working;
  for (int64_t tp = 1; tp <= heads; ++tp) {
    if (works(tp)) working.push_back(tp);
  }
  throw InputError("parallelism.tensor_parallel_degree is ", layout.tp,
                   "; it must divide both model.n_heads = ", heads, " and ", key,
                   layout.cp > 1 ? " / cp" : "", " = ", seq_len / layout.cp,
                   ". These degrees would work: ", join(working));
}

void check_expert_degrees(const Layout& layout) {
  if (layout.etp != 1 && layout.etp != layout.tp) {
    throw InputError("parallelism.expert_tensor_parallel_degree is ", layout.etp,
                     "; it must be 1, or parallelism.tensor_parallel_degree = ", layout.tp);
  }
  const int ranks = layout.fsdp * layout.cp * layout.tp / layout.etp;
  if (ranks % layout.ep == 0) return;
  throw InputError("parallelism.expert_parallel_degree is ", layout.ep,
                   ". It adds no ranks, so it must divide fsdp x cp x tp",
                   layout.etp > 1 ? " / etp" : "", " = ", ranks,
                   ". Lower it, or run on more ranks, as in fsdp=", layout.ep, ",ep=", layout.ep);
}

/// A rank holds the ids of two steps, and a pipeline's schedule lists every micro-batch.
void check_batch_limits(const MeshSpec& mesh, int64_t global_batch) {
  constexpr int64_t kMostSamples = int64_t{1} << 17;
  constexpr int64_t kMostTokens = int64_t{1} << 27;
  constexpr int64_t kMostMicroBatches = 4096;
  const int64_t local_batch = mesh.keys.local_batch_size;
  const int64_t per_rank = global_batch / mesh.layout.data_parallel();
  const int64_t seq_len = mesh.batch.seq_len;
  const int64_t most = std::min(kMostSamples, kMostTokens / seq_len);
  const bool by_local = local_batch > most;
  if (by_local || per_rank > most) {
    throw InputError(
        "training.", by_local ? "local" : "global", "_batch_size is ",
        by_local ? local_batch : global_batch, ", whose ids alone would take an estimated ",
        byte_size(16 * (by_local ? local_batch : per_rank) * seq_len),
        " on a rank. It counts samples, not tokens, and with training.seq_len = ", seq_len,
        " the limit is ", with_commas(most), " for each data-parallel rank");
  }
  if (local_batch / mesh.micro_batch > kMostMicroBatches) {
    throw InputError("training.local_batch_size is ", local_batch, "; the limit is ",
                     with_commas(kMostMicroBatches),
                     " micro-batches of a pipeline. Lower it, and keep the step's size with "
                     "training.global_batch_size");
  }
}

void check_batch(const MeshSpec& mesh, int64_t global_batch) {
  check_batch_limits(mesh, global_batch);
  const int64_t local_batch = mesh.keys.local_batch_size;
  const int ranks = mesh.layout.data_parallel();
  if (global_batch % (local_batch * ranks) != 0) {
    const int64_t fitting = std::gcd(global_batch / ranks, local_batch);
    throw InputError("training.global_batch_size is ", global_batch, "; it must be a multiple of ",
                     local_batch * ranks, ", which is training.local_batch_size = ", local_batch,
                     " times ", ranks, " data-parallel ranks",
                     global_batch % ranks == 0
                         ? concat(". training.local_batch_size = ", fitting, " gives the same run")
                         : "");
  }
  if (local_batch % mesh.micro_batch != 0) {
    throw InputError("parallelism.pipeline_parallel_microbatch_size is ", mesh.micro_batch,
                     "; it must divide training.local_batch_size = ", local_batch);
  }
}

void check_batches(const MeshSpec& mesh) {
  check_batch(mesh, mesh.batch.global);
  for (const auto& [step, global_batch] : mesh.batch.changes) {
    try {
      check_batch(mesh, global_batch);
    } catch (const InputError& error) {
      throw InputError("in the stage from step ", step, " in training.stages, ", error.what());
    }
  }
}

std::function<nn::Keep(int)> activation_checkpointing(const MeshKeys& keys) {
  const auto always = [](nn::Keep keep) { return [keep](int) { return keep; }; };
  if (keys.recompute == Recompute::kNone) return always(nn::Keep::kEverything);
  if (keys.recompute == Recompute::kFull) return always(nn::Keep::kInput);
  const std::string option = lowercase(keys.selective_ac_option);
  if (option == "op") return always(nn::Keep::kCostlyOutputs);
  int interval = -1;
  std::from_chars(option.data(), option.data() + option.size(), interval);
  if (interval < 0 || concat(interval) != option) {
    throw InputError("activation_checkpoint.selective_ac_option is \"", keys.selective_ac_option,
                     R"("; it must be "op" or a number of layers)");
  }
  return [interval](int block) {
    return interval == 0 || (block + 1) % interval == 0 ? nn::Keep::kInput : nn::Keep::kEverything;
  };
}

}  // namespace

parallel::FsdpOptions fsdp_options(const MeshKeys& keys) {
  const ReshardPolicy policy = keys.fsdp_reshard_after_forward;
  parallel::FsdpOptions options{.prefetch = keys.fsdp_prefetch,
                                .keep = activation_checkpointing(keys)};
  // A pipeline's micro-batches are too small to pay for a gather each.
  if (policy == ReshardPolicy::kNever || keys.pipeline_parallel_degree > 1)
    options.reshard = parallel::Reshard::kNever;
  if (policy == ReshardPolicy::kAlways) options.reshard = parallel::Reshard::kAlways;
  return options;
}

StepSpec StepSpec::on_mesh(const MeshKeys& keys, BatchSizes batch, int world_size) const {
  Layout layout = Layout::of(keys, world_size);
  if (!model.has_experts) layout.ep = layout.etp = 1;
  if (batch.global == -1) batch.global = keys.local_batch_size * layout.data_parallel();
  StepSpec result = *this;
  MeshSpec& split = result.mesh;
  split = {.keys = keys,
           .layout = layout,
           .batch = batch,
           .micro_batch = keys.micro_batch(),
           .bitwise_pieces = bitwise_pieces(*this)};
  layout.write_to(split.keys);

  check_bitwise(result);
  check_expert_degrees(layout);
  check_sequence_and_heads(model, layout, batch.seq_len, "training.seq_len");
  if (batch.validation_seq_len)
    check_sequence_and_heads(model, layout, *batch.validation_seq_len, "validation.seq_len");
  check_batches(split);

  split.fsdp = fsdp_options(keys);
  // A frozen weight costs fewer FLOPs, which moves the cuts between the stages.
  const std::unique_ptr<nn::Model> built = model.build();
  optimizer.freeze(*built);
  split.pipeline = plan_pipeline(split.keys, *built, batch.seq_len);
  parallel::simulate(split.pipeline.schedule, parallel::FirstLaunch::kWaitsForTransfers);
  return result;
}

MeshKeys fit_batch(MeshKeys keys, const BatchSizes& batch, const Layout& layout) {
  if (batch.global % layout.data_parallel() != 0) {
    throw InputError("training.global_batch_size is ", batch.global,
                     "; it must be a multiple of the ", layout.data_parallel(),
                     " data-parallel ranks");
  }
  int64_t per_rank = batch.global / layout.data_parallel();
  for (const auto& [step, global_batch] : batch.changes)
    per_rank = std::gcd(per_rank, global_batch / layout.data_parallel());
  while (per_rank % keys.local_batch_size != 0) --keys.local_batch_size;
  int64_t& micro_batch = keys.pipeline_parallel_microbatch_size;
  micro_batch = std::gcd(micro_batch, keys.local_batch_size);
  return keys;
}

}  // namespace meshtrain::job
