#include "trainer/hardware.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cstdlib>

#include "checkpoint/manifest.h"
#include "device/cpu.h"
#include "device/gpu.h"
#include "device/gpu_models.h"
#include "device/memory.h"
#include "device/peak_flops.h"
#include "device/threads.h"
#include "diagnostics/stamp.h"
#include "kernels/detail/gemm_rate.h"
#include "trainer/kernel_choice.h"

namespace meshtrain::trainer {
namespace {

/// Starts this rank's threads, and returns how many cores they can keep busy. Ranks with the same
/// affinity divide it, so a rank that its launcher has bound keeps all the cores that it was given.
double take_cores(int ranks_on_this_machine, bool may_pin, const parallel::Group& world_group) {
  const std::vector<int> cores = device::allowed_cores();
  const std::string place = concat(host_name(), " ", join(cores));
  const std::vector<std::string> places = world_group.share(place);
  const int64_t sharers = std::ranges::count(places, place);
  const double share = std::min(static_cast<double>(cores.size()) / static_cast<double>(sharers),
                                device::core_quota() / ranks_on_this_machine);
  const char* requested = std::getenv("OMP_NUM_THREADS");
  int threads = requested == nullptr ? 0 : static_cast<int>(std::strtol(requested, nullptr, 10));
  if (threads < 1) threads = std::max(1, static_cast<int>(share));
  device::set_thread_count(threads);
  const int64_t each = std::ssize(cores) / sharers;
  if (may_pin && sharers > 1 && threads <= each) {
    const int64_t before = std::count(places.begin(), places.begin() + world_group.rank(), place);
    device::pin_threads(std::span(cores).subspan(before * each, each));
  }
  return std::min<double>(threads, share);
}

c10::ScalarType choose_dtype(const job::ComputeKeys& keys, const parallel::Group& world_group,
                             const Log& log) {
  if (keys.mixed_precision_param == c10::kFloat) return c10::kFloat;
  const bool can = planned_dtype(keys, /*is_gpu=*/false) == c10::kBFloat16;
  if (std::ranges::count(world_group.share(can ? "yes" : "no"), "no") == 0) return c10::kBFloat16;
  log.info("computing in float32, not bfloat16: ", keys.cpu_bfloat16 == job::Switch::kOff
                                                       ? "debug.cpu_bfloat16 is off"
                                                       : "the CPU has no instructions for it");
  return c10::kFloat;
}

/// The bitwise mode needs this, since the width of a vector decides the order of a sum.
void check_one_instruction_set(const parallel::Group& world_group) {
  const std::vector<std::string> names =
      world_group.share(device::name_of(device::instruction_set()));
  const auto other =
      std::ranges::find_if(names, [&](const std::string& name) { return name != names[0]; });
  if (other == names.end()) return;
  throw InputError("training.bitwise needs one instruction set, but rank 0 has ", names[0],
                   " and rank ", other - names.begin(), " has ", *other,
                   ". Set debug.cpu_instructions to one that all have");
}

Hardware set_up_cpu(const job::ComputeKeys& keys, double cores, const parallel::Group& world_group,
                    const Log& log) {
  device::reuse_freed_memory();
  const c10::ScalarType dtype = choose_dtype(keys, world_group, log);
  const bool measures = !keys.peak_flops && world_group.rank() == 0;
  const int threads = device::thread_count();
  return {.compute = dtype,
          .peak_flops = measures ? device::measure_core_peak_flops(dtype) * cores : 0,
          .name = concat(device::cpu_name(), ", ", device::name_of(device::instruction_set()), ", ",
                         threads, threads == 1 ? " thread" : " threads", " a rank")};
}

/// NCCL refuses two ranks with the same host and GPU. So each rank claims to be a host of its own,
/// and they talk as hosts do, through sockets.
void let_nccl_share_a_gpu(int local_rank) {
  for (const auto& [name, value] :
       {std::pair<const char*, std::string>{"NCCL_HOSTID", concat("meshtrain-rank-", local_rank)},
        {"NCCL_NET", "Socket"},
        {"NCCL_SOCKET_IFNAME", "lo"},
        // NVLink between hosts would take the shared GPU for two.
        {"NCCL_MNNVL_ENABLE", "0"},
        {"NCCL_NVLS_ENABLE", "0"}}) {
    ::setenv(name, value.c_str(), /*overwrite=*/1);
  }
}

Hardware set_up_gpu(const job::ComputeKeys& keys, c10::Device gpu, int ranks_on_this_machine,
                    const parallel::Group& world_group) {
  const device::GpuProperties properties = device::gpu_properties(gpu.index());
  const auto sharers = std::ranges::count(world_group.share(properties.id), properties.id);
  if (sharers > 1 && !keys.share_gpu) {
    throw InputError(sharers, " ranks would share one GPU, of the ", device::gpu_count(),
                     " that they see. Start one rank for each GPU, or set job.device = \"cpu\". ",
                     "For a test, debug.share_gpu allows it");
  }
  if (keys.share_gpu && ranks_on_this_machine < world_group.size()) {
    throw InputError("debug.share_gpu connects the ranks on loopback, so all ", world_group.size(),
                     " must be on one machine, and this one has ", ranks_on_this_machine);
  }
  if (properties.generation < 8) {
    throw InputError("the ", properties.name,
                     " is older than the A100 (compute capability 8.0), the oldest ",
                     "that this build runs on. Set job.device = \"cpu\"");
  }
  if (keys.deterministic) {
    // LibTorch's GEMMs refuse to run deterministically without this variable.
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
  }
  const c10::ScalarType dtype = planned_dtype(keys, /*is_gpu=*/true);
  Hardware hardware{.compute = at::TensorOptions(gpu).dtype(dtype),
                    .name = concat(properties.name, ", ", byte_size(properties.memory_bytes))};
  if (const auto model = device::find_gpu_model(properties.name)) {
    hardware.peak_flops = model->peak_flops(dtype);
    hardware.source_of_peak = "its data sheet";
  } else {
    hardware.peak_flops =
        kernels::measure_gemm_flops(hardware.compute, /*side=*/4096, /*seconds=*/0.05);
    hardware.source_of_peak = "a GEMM, measured, since this GPU is not in our table";
  }
  hardware.peak_flops /= static_cast<double>(sharers);
  return hardware;
}

}  // namespace

c10::Device take_device(const job::ComputeKeys& keys, int local_rank) {
  if (keys.device != job::DeviceKind::kCuda) return c10::kCPU;
  if (keys.share_gpu) let_nccl_share_a_gpu(local_rank);
  // A launcher may show each rank only one GPU.
  const int index = local_rank % device::gpu_count();
  device::use_gpu(index);
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

c10::ScalarType planned_dtype(const job::ComputeKeys& keys, bool is_gpu) {
  if (keys.mixed_precision_param == c10::kFloat) return c10::kFloat;
  const device::InstructionSet usable = std::min(device::instruction_set(), keys.cpu_instructions);
  const bool cpu_takes_it =
      keys.cpu_bfloat16 == job::Switch::kOn || (keys.cpu_bfloat16 == job::Switch::kAuto &&
                                                usable == device::InstructionSet::kAvx512Bfloat16);
  return is_gpu || cpu_takes_it ? c10::kBFloat16 : c10::kFloat;
}

Hardware set_up_hardware(const job::StepSpec& spec, c10::Device device, int ranks_on_this_machine,
                         const parallel::Group& world_group, const Log& log) {
  const job::ComputeKeys& keys = spec.compute;
  device::limit_instruction_set(keys.cpu_instructions);
  if (keys.bitwise) check_one_instruction_set(world_group);
  const double cores = take_cores(ranks_on_this_machine, /*may_pin=*/device.is_cpu(), world_group);
  Hardware hardware = device.is_cuda()
                          ? set_up_gpu(keys, device, ranks_on_this_machine, world_group)
                          : set_up_cpu(keys, cores, world_group, log);
  hardware.peak_flops = keys.peak_flops.value_or(hardware.peak_flops);
  log.info("device: ", hardware.name, ", ",
           checkpoint::dtype_name(hardware.compute.dtype().toScalarType()), ", peak ",
           fixed(hardware.peak_flops / 1e9, 1), " GFLOP/s a rank (",
           keys.peak_flops ? "metrics.peak_flops" : hardware.source_of_peak, ")");
  hardware.kernel_faults = choose_kernels(spec, hardware.compute, world_group, log);
  return hardware;
}

}  // namespace meshtrain::trainer
