#include "trainer/hardware.h"

#include <unistd.h>

#include <algorithm>
#include <array>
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

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// Starts this rank's threads, and returns how many cores they can keep busy. Ranks with the same
/// affinity divide it, so one that its launcher has bound already keeps all that it was given.
double take_cores(int ranks_on_this_machine, const parallel::Group& everyone) {
  const std::vector<int> cores = device::allowed_cores();
  const std::string place = concat(host_name(), " ", join(cores));
  const std::vector<std::string> places = everyone.share(place);
  const int64_t sharers = std::ranges::count(places, place);
  const double share = std::min(static_cast<double>(cores.size()) / static_cast<double>(sharers),
                                device::core_quota() / ranks_on_this_machine);
  const char* requested = std::getenv("OMP_NUM_THREADS");
  int threads = requested == nullptr ? 0 : static_cast<int>(std::strtol(requested, nullptr, 10));
  if (threads < 1) threads = std::max(1, static_cast<int>(share));
  device::set_thread_count(threads);
  const int64_t each = std::ssize(cores) / sharers;
  if (sharers > 1 && threads <= each) {
    const int64_t before = std::count(places.begin(), places.begin() + everyone.rank(), place);
    device::pin_threads(std::span(cores).subspan(before * each, each));
  }
  return std::min<double>(threads, share);
}

}  // namespace

Hardware set_up_hardware(const Config& config, int ranks_on_this_machine,
                         const parallel::Group& everyone, const Log& log) {
  device::reuse_freed_memory();
  device::limit_instruction_set(limit_for(config.debug.cpu_instructions));
  const double cores = take_cores(ranks_on_this_machine, everyone);
  const int threads = device::thread_count();

  Hardware hardware{.compute_dtype = choose_dtype(config, everyone, log),
                    .peak_flops = config.metrics.peak_flops.value_or(0)};
  if (!config.metrics.peak_flops && everyone.rank() == 0) {
    hardware.peak_flops = device::measure_core_peak_flops(hardware.compute_dtype) * cores;
  }
  log.info("device: ", device::cpu_name(), ", ", device::name_of(device::instruction_set()), ", ",
           threads, threads == 1 ? " thread" : " threads", " a rank, ",
           checkpoint::dtype_name(hardware.compute_dtype), ", peak ",
           fixed(hardware.peak_flops / 1e9, 1), " GFLOP/s a rank (",
           config.metrics.peak_flops ? "metrics.peak_flops" : "measured", ")");
  return hardware;
}

}  // namespace meshtrain::trainer
