#pragma once

#include "models/family.h"
#include "models/hf/detail/fields.h"

// The keys of config.json for experts and latent attention. A class of `transformers` has those
// that its `defaults` list, and fixed values in place of the others.
namespace meshtrain::models {

inline bool has_experts(const io::Json& defaults) {
  return defaults.contains("num_experts_per_tok");
}

/// `given` is the file without the defaults. `sizes` has its layers and its feed-forward width.
void read_experts(const Fields& given, const io::Json& defaults, ModelSizes& sizes);
void read_latent_attention(const Fields& config, ModelSizes& sizes);

/// Adds the keys to `config`, and refuses sizes that the class cannot express.
void write_experts(const Family& family, const ModelSizes& sizes, io::Json& config);
void write_latent_attention(const ModelSizes& sizes, io::Json& config);

/// Refuses the export of a model whose `key` the family's class cannot express. `needed` is the
/// value that it can, if there is one.
[[noreturn]] void refuse_export(const Family& family, std::string_view key,
                                const std::string& needed = "");

}  // namespace meshtrain::models
