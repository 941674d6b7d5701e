#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

namespace meshtrain::cuda_double {

/// Does on the host what one of LibTorch's GPU-only attention operators does, with the conditions
/// and layouts of its sources. False for any other operator.
bool run_attention(const std::string& name, std::vector<c10::IValue>& stack);

}  // namespace meshtrain::cuda_double
