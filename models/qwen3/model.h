#pragma once

#include "models/llama3/model.h"

namespace meshtrain::models::qwen3 {

/// Qwen3: a Llama with an RMSNorm on each head's queries and keys.
std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend);

}  // namespace meshtrain::models::qwen3
