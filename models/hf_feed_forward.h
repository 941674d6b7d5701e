#pragma once

#include "models/hf_fields.h"

// What config.json says of the feed-forward half, beyond the keys that have a `hf_name`. `defaults`
// has the keys of the class.
namespace meshtrain::models {

/// Sets what a class computes without having a key for it. One that has a width for its shared
/// expert, as Qwen's do, has exactly one, behind a gate.
void imply_hf_feed_forward(const io::Json& defaults, ModelSizes& sizes);
/// Reads the activation, and sets what the class implies.
void read_hf_feed_forward(const HfFields& config, const io::Json& defaults, ModelSizes& sizes);
/// Returns false if the class cannot compute the model's activation.
[[nodiscard]] bool write_hf_activation(const ModelSizes& sizes, const io::Json& defaults,
                                       io::Json& config);

}  // namespace meshtrain::models
