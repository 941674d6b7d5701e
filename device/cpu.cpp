#include "device/cpu.h"

#include <hwy/targets.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace meshtrain::device {
namespace {

// A better Highway target has a lower bit.
constexpr int64_t better_than(int64_t target) { return target - 1; }

bool cpu_multiplies_bfloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

}  // namespace

InstructionSet instruction_set() {
  const int64_t targets = hwy::SupportedTargets();
  // The query above also resets Highway's choice to all that the CPU has, limit or no limit.
  hwy::GetChosenTarget().Update(targets);
  if ((targets & better_than(HWY_AVX3)) != 0 && cpu_multiplies_bfloat16()) {
    return InstructionSet::kAvx512Bfloat16;
  }
  if ((targets & HWY_AVX3) != 0) return InstructionSet::kAvx512;
  return (targets & HWY_AVX2) != 0 ? InstructionSet::kAvx2 : InstructionSet::kPortable;
}

void limit_instruction_set(InstructionSet highest) {
  int64_t disabled = 0;
  if (highest == InstructionSet::kAvx512) disabled = better_than(HWY_AVX3);
  if (highest == InstructionSet::kAvx2) disabled = better_than(HWY_AVX2);
  if (highest == InstructionSet::kPortable) disabled = better_than(HWY_SSE4);
  hwy::DisableTargets(disabled);
  instruction_set();
}

std::string name_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::kAvx512Bfloat16:
      return "AVX-512 BF16";
    case InstructionSet::kAvx512:
      return "AVX-512";
    case InstructionSet::kAvx2:
      return "AVX2";
    case InstructionSet::kPortable:
      break;
  }
  return "portable";
}

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

int usable_cores() {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : static_cast<int>(std::thread::hardware_concurrency());
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, static_cast<int>((quota + period - 1) / period));
  }
  return std::max(cores, 1);
}

}  // namespace meshtrain::device
