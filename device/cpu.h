#pragma once

#include <cstdint>
#include <string>

namespace meshtrain::device {

enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512, kAvx512Bfloat16 };

/// What the SIMD kernels run on: the best that the CPU has, within the limit.
InstructionSet instruction_set();
/// Holds for the whole process. Call it while no kernel runs.
void limit_instruction_set(InstructionSet highest);
std::string name_of(InstructionSet set);

std::string cpu_name();
/// The cores that this process may use, given its affinity and its container's quota.
int usable_cores();

}  // namespace meshtrain::device
