#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "io/file.h"
#include "models/family.h"

// Hugging Face's config.json.
namespace meshtrain::models {

/// What a config.json describes.
struct HfModel {
  std::string family;
  ModelSizes sizes;
  std::optional<int64_t> eos_id;  ///< the first, if there are several
};

/// A setting that would change the model's function, and that we lack, is refused by name.
HfModel read_hf_config(const io::Path& file, const std::vector<Family>& known = families());

/// What a config.json holds beside the sizes.
struct HfExtras {
  std::string dtype;
  int64_t context_length;
  std::optional<int64_t> bos_id;
  std::optional<int64_t> eos_id;
};

std::string format_hf_config(const Family& family, const ModelSizes& sizes, const HfExtras& extras);

}  // namespace meshtrain::models
