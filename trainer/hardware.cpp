#include "trainer/hardware.h"

#include <algorithm>
#include <cstdlib>

#include "checkpoint/manifest.h"
#include "device/cpu.h"
#include "device/memory.h"
#include "device/peak_flops.h"
#include "device/threads.h"

namespace meshtrain::trainer {
namespace {

using device::InstructionSet;

InstructionSet limit_for(const std::string& setting) {
  if (setting == "portable") return InstructionSet::kPortable;
  if (setting == "avx2") return InstructionSet::kAvx2;
  return setting == "avx512" ? InstructionSet::kAvx512 : InstructionSet::kAvx512Bfloat16;
}

c10::ScalarType choose_dtype(const Config& config, const parallel::Group& everyone,
                             const Log& log) {
  if (config.training.mixed_precision_param == "float32") return c10::kFloat;
  const std::string& setting = config.debug.cpu_bfloat16;
  const bool native = device::instruction_set() == InstructionSet::kAvx512Bfloat16;
  const bool all_native = std::ranges::count(everyone.share(native ? "yes" : "no"), "no") == 0;
  if (setting == "on" || (setting == "auto" && all_native)) return c10::kBFloat16;
  log.info("computing in float32, not bfloat16: ",
           setting == "off" ? "debug.cpu_bfloat16 is off" : "the CPU has no instructions for it");
  return c10::kFloat;
}

}  // namespace

Hardware set_up_hardware(const Config& config, int ranks_on_this_machine,
                         const parallel::Group& everyone, const Log& log) {
  device::reuse_freed_memory();
  device::limit_instruction_set(limit_for(config.debug.cpu_instructions));
  const double core_share = static_cast<double>(device::usable_cores()) / ranks_on_this_machine;
  const char* requested = std::getenv("OMP_NUM_THREADS");
  int threads = requested == nullptr ? 0 : static_cast<int>(std::strtol(requested, nullptr, 10));
  if (threads < 1) threads = std::max(1, static_cast<int>(core_share));
  device::set_thread_count(threads);

  Hardware hardware{.compute_dtype = choose_dtype(config, everyone, log),
                    .peak_flops = config.metrics.peak_flops.value_or(0)};
  if (!config.metrics.peak_flops && everyone.rank() == 0) {
    hardware.peak_flops = device::measure_core_peak_flops(hardware.compute_dtype) *
                          std::min<double>(threads, core_share);
  }
  log.info("device: ", device::cpu_name(), ", ", device::name_of(device::instruction_set()), ", ",
           threads, threads == 1 ? " thread" : " threads", " a rank, ",
           checkpoint::dtype_name(hardware.compute_dtype), ", peak ",
           fixed(hardware.peak_flops / 1e9, 1), " GFLOP/s a rank (",
           config.metrics.peak_flops ? "metrics.peak_flops" : "measured", ")");
  return hardware;
}

}  // namespace meshtrain::trainer
