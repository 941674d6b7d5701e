#pragma once

#include <cstdint>

#include "nn/module.h"
#include "parallel/comm/group.h"

namespace meshtrain::parallel {

enum class ContextMethod : uint8_t {
  kAllGather,  ///< Each rank gathers all keys and values.
  kRing,       ///< They go round a ring, while each rank attends to the part that it has.
};

/// The positions that one of `degree` ranks holds, in order. The sequence is cut into `2 * degree`
/// pieces, and a rank takes one from each end, so that all have the same causal work.
at::Tensor context_positions(int64_t seq_len, int index, int degree);

/// Has each AttentionCore of the model reach the keys of the whole group.
void apply_context_parallel(nn::Module& model, const Group& group, ContextMethod method);

}  // namespace meshtrain::parallel
