#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace meshtrain::device {

enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512, kAvx512Bfloat16 };

/// What the SIMD kernels run on: the best that the CPU has, within the limit.
InstructionSet instruction_set();
/// Holds for the whole process. Call it while no kernel runs.
void limit_instruction_set(InstructionSet highest);
std::string name_of(InstructionSet set);

std::string cpu_name();
/// This process's affinity, with the hardware threads of a core and the cores of a socket together.
std::vector<int> allowed_cores();
/// How many cores' time the container may use. It is infinite if there is no limit.
double core_quota();
/// How many cores this process can keep busy, given both.
int usable_cores();

}  // namespace meshtrain::device
