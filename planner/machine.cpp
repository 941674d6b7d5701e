#include "planner/machine.h"

#include <algorithm>

#include "device/cpu.h"
#include "device/gpu.h"
#include "device/gpu_models.h"
#include "device/memory.h"
#include "device/peak_flops.h"
#include "diagnostics/error.h"
#include "job/device_choice.h"
#include "trainer/hardware.h"

namespace meshtrain::planner {
namespace {

constexpr double kGib = 0x1p30;
/// What a run adds to this process: library code that it touches, and each thread's scratch.
constexpr double kRunningCodeBytes = 36 * 0x1p20;
constexpr double kBytesPerThread = 3 * 0x1p20;

Machine this_cpu(const job::ComputeKeys& compute, int world_size) {
  const c10::ScalarType dtype = trainer::planned_dtype(compute, false);
  const double cores = static_cast<double>(device::usable_cores()) / world_size;
  const double peak = compute.peak_flops.value_or(device::measure_core_peak_flops(dtype) * cores);
  return {.name = device::cpu_name(),
          .dtype = dtype,
          .ranks_per_machine = world_size,
          .memory_bytes = static_cast<double>(device::total_memory_bytes()) / world_size,
          .runtime_bytes = static_cast<double>(device::peak_memory_bytes()) + kRunningCodeBytes +
                           (kBytesPerThread * std::max(cores, 1.0)),
          .peak_flops = peak,
          .product_flops = 0.85 * peak,
          .attention_flops = 0.7 * peak,
          .memory_rate = 10e9 * cores,
          .link_rate = 2e9 * cores,
          .network_rate = 2e9 * cores,
          .hop_seconds = 50e-6,
          .pass_seconds = 200e-6};
}

// The shares of the data sheet's rates are assumptions, and so is a network of 400 Gbit/s for each
// GPU.
Machine gpu(const device::GpuModel& model, const job::ComputeKeys& compute, int gpus_per_machine) {
  const c10::ScalarType dtype = trainer::planned_dtype(compute, true);
  const double peak = compute.peak_flops.value_or(model.peak_flops(dtype));
  return {.name = std::string(model.words_in_name),
          .is_gpu = true,
          .dtype = dtype,
          .ranks_per_machine = gpus_per_machine,
          .memory_bytes = model.memory_gib * kGib,
          .runtime_bytes = kGib,  // CUDA's context and the libraries' kernels
          .peak_flops = peak,
          .product_flops = 0.68 * peak,
          .attention_flops = 0.5 * peak,
          .memory_rate = 0.8e9 * model.memory_gb_per_second,
          .link_rate = 0.75e9 * model.link_gb_per_second,
          .network_rate = 0.85 * 50e9,
          .hop_seconds = 3e-6,
          .bytes_per_group = kGib,
          .pass_seconds = 300e-6};
}

}  // namespace

Machine Machine::named(const std::string& device, const job::ComputeKeys& compute, int world_size,
                       int gpus_per_machine) {
  const std::string key = lowercase(device);
  using enum job::DeviceKind;
  if (key == "cpu" ||
      (key == "auto" && (compute.device == kCpu || job::resolve_device(kAuto) == kCpu))) {
    return this_cpu(compute, world_size);
  }
  const std::string name = key == "auto" ? device::gpu_properties(0).name : device;
  std::vector<std::string_view> keys;
  for (const device::GpuModel& model : device::gpu_models()) {
    if (keys.emplace_back(model.key) == key) return gpu(model, compute, gpus_per_machine);
  }
  if (const auto model = device::find_gpu_model(name))
    return gpu(*model, compute, gpus_per_machine);
  throw InputError("--device is \"", name, "\"; it must be one of cpu, ", join(keys));
}

}  // namespace meshtrain::planner
