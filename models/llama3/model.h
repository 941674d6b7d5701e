#pragma once

#include "models/common/decoder.h"

namespace meshtrain::models::llama3 {

// Programs know the common decoder by these names too.
using common::Attention;
using common::BlockSettings;
using common::build_with;
using common::heads_of;
using common::MakeAttention;

/// Llama 3 (Grattafiori et al. 2024): the common decoder as it is.
std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend);

}  // namespace meshtrain::models::llama3
