#pragma once

#include "models/hf_fields.h"

// RoPE in config.json. Version 4 of `transformers` has `rope_theta` and `rope_scaling`, and version
// 5 has both in `rope_parameters`. A class has a RoPE for each type of layer if its defaults have a
// `rope_parameters` with "full_attention" and "sliding_attention".
namespace meshtrain::models {

[[nodiscard]] bool has_rope_per_layer_type(const io::Json& defaults);

/// `given` is the file without the class's `defaults`.
void read_hf_rope(const HfFields& given, const io::Json& defaults, int64_t context_length,
                  ModelSizes& sizes);
/// Refuses a file in which version 4 would take one base, and version 5 another.
void refuse_two_rope_bases(const HfFields& given, const std::string& origin);

/// Writes the keys of a settled RoPE, so that both versions read the same.
void write_hf_rope(const ModelSizes& sizes, const io::Json& defaults, io::Json& config);

}  // namespace meshtrain::models
