#include "planner/memory_check.h"

#include "device/gpu.h"
#include "device/memory.h"
#include "diagnostics/error.h"
#include "planner/estimate.h"
#include "trainer/hardware.h"
#include "trainer/micro_batches.h"
#include "trainer/parallel_model.h"

namespace meshtrain::planner {
namespace {

constexpr const char* kSmallerActivations =
    R"(Lower training.local_batch_size or training.seq_len, or set activation_checkpoint.mode = "full")";

/// Returns the bytes of the float32 weights, gradients and optimizer state of one replica.
double state_bytes(const job::StepSpec& spec) {
  const auto model = trainer::build_transformed(spec);
  const auto optimizer = spec.optimizer.make();
  double bytes = 0;
  for (const nn::Parameter* parameter : model->parameters()) {
    const nn::WeightStorage storage = parameter->storage(at::kFloat);
    const int64_t each = storage.master.element_bytes() +
                         (parameter->is_frozen() ? 0 : storage.gradient.element_bytes());
    const auto numel = static_cast<double>(parameter->numel());
    bytes +=
        (static_cast<double>(each) * numel) + optimizer_state_bytes(*optimizer, *parameter, numel);
  }
  return bytes;
}

int ranks_on_a_gpu(const job::StepSpec& spec, int ranks_on_this_machine) {
  return spec.compute.share_gpu ? ((ranks_on_this_machine - 1) / device::gpu_count()) + 1 : 1;
}

/// A GPU, or a machine's main memory, and the ranks that share it.
struct SharedMemory {
  SharedMemory(const job::StepSpec& spec, int ranks_on_this_machine)
      : on_gpu(spec.compute.device == job::DeviceKind::kCuda),
        sharers(on_gpu ? ranks_on_a_gpu(spec, ranks_on_this_machine) : ranks_on_this_machine),
        available(static_cast<double>(
            device::total_memory_bytes(on_gpu ? c10::Device(c10::kCUDA, 0) : c10::kCPU))),
        state(state_bytes(spec) * spec.mesh.layout.ddp * sharers / spec.mesh.layout.world_size()) {}

  [[nodiscard]] std::string shortage(double needed) const {
    return concat("an estimated ", fixed(needed / 0x1p30, 1), " GiB on ",
                  on_gpu ? "a GPU" : "this machine", ", which has ", fixed(available / 0x1p30, 1),
                  " GiB. ");
  }

  bool on_gpu;
  int sharers;
  double available;
  double state;
};

/// Returns the peak of a rank's activations while it validates on a set of that many samples.
int64_t validation_peak_bytes(const job::StepSpec& spec, int64_t samples, c10::ScalarType dtype) {
  const MetaRun run(spec, trainer::validation_batch(spec, 0, samples), dtype);
  if (!spec.model.support.meta_tensors) return run.stream_bytes(0);
  int64_t peak = 0;
  for (int unit = 0; unit < std::ssize(run.first_of_kind); ++unit) {
    if (run.first_of_kind[unit] == unit) peak = std::max(peak, run.forward_peak_bytes(unit));
  }
  return peak;
}

void check_validation_memory(const job::StepSpec& spec, int64_t samples,
                             int ranks_on_this_machine) {
  const job::MeshSpec& mesh = spec.mesh;
  const int64_t batch = std::min(samples, mesh.keys.validation_batch_size);
  if (mesh.batch.validation_seq_len <= mesh.batch.seq_len && batch <= mesh.keys.local_batch_size)
    return;
  const SharedMemory memory(spec, ranks_on_this_machine);
  const int64_t each =
      validation_peak_bytes(spec, samples, trainer::planned_dtype(spec.compute, memory.on_gpu));
  const double needed = memory.state + (static_cast<double>(each) * memory.sharers);
  if (needed <= memory.available) return;
  throw InputError("validation needs ", memory.shortage(needed), "Lower validation.seq_len",
                   batch > 1 ? " or validation.local_batch_size" : "",
                   spec.model.keys.attention_backend == "math"
                       ? R"(, or set model.attention_backend = "auto")"
                       : "");
}

}  // namespace

void check_memory(const job::StepSpec& spec, int64_t validation_samples,
                  int ranks_on_this_machine) {
  if (validation_samples > 0) {
    check_validation_memory(spec, validation_samples, ranks_on_this_machine);
    return;
  }
  const SharedMemory memory(spec, ranks_on_this_machine);
  const auto& [on_gpu, sharers, available, state] = memory;
  // Sizes beyond all reason stop here, before they can overflow.
  double needed = state;
  const bool state_fits = needed <= available;
  if (state_fits) {
    const StepCounts counts = StepCounts::of(spec, trainer::planned_dtype(spec.compute, on_gpu),
                                             UnitCode::kRunIfDeclared);
    needed = static_cast<double>(counts.fullest().peak_bytes());
    if (sharers > 1) {
      needed = 0;
      for (const RankStep& stage : counts.stages) needed += static_cast<double>(stage.peak_bytes());
      needed *= static_cast<double>(sharers) / static_cast<double>(counts.stages.size());
    }
  }
  if (needed <= available) return;
  throw InputError(
      state_fits ? "the run needs " : "the weights, gradients and optimizer state alone need ",
      memory.shortage(needed),
      state_fits ? kSmallerActivations : "Choose a smaller model, or shard it over more devices",
      ". `meshtrain plan --search` finds the layouts that fit");
}

void check_gpu_memory_left(const job::StepSpec& spec, int rank, int gpu) {
  const int stage = spec.mesh.layout.mesh().slice({"pp"}).index_of(rank);
  const int64_t needed = StepCounts::of(spec, trainer::planned_dtype(spec.compute, /*is_gpu=*/true),
                                        UnitCode::kRunIfDeclared)
                             .stages.at(stage)
                             .peak_bytes();
  const int64_t usable = device::usable_gpu_bytes(gpu);
  if (needed <= usable) return;
  // This is no InputError, since another process may free its memory and a restart then succeed.
  throw Error("the run needs an estimated ", byte_size(needed), " on GPU ", gpu,
              ", where CUDA, NCCL's buffers and other processes leave ", byte_size(usable), " of ",
              byte_size(device::gpu_properties(gpu).memory_bytes), ". ", kSmallerActivations);
}

}  // namespace meshtrain::planner
