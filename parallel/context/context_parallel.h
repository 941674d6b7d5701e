#pragma once

#include <cstdint>

#include "nn/module.h"
#include "parallel/comm/group.h"

namespace meshtrain::parallel {

enum class ContextMethod : uint8_t {
  kAllGather,  ///< Each rank all-gathers the keys and values.
  kRing,       ///< Ring attention (Liu et al. 2023): key-value blocks go round a ring.
};

/// Returns the sorted positions of rank `index` under zigzag sharding: the sequence is cut into `2
/// * degree` chunks and a rank takes one from each end, which balances causal attention.
at::Tensor context_positions(int64_t seq_len, int index, int degree);

/// Makes each AttentionCore of the model attend to the keys of all ranks in `group`, each
/// DeltaCore pass its state along them, and each Router count the tokens of all. It refuses a
/// TokenMixer that does not declare `context_parallel`.
void apply_context_parallel(nn::Module& model, const Group& group, ContextMethod method);

}  // namespace meshtrain::parallel
