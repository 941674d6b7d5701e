#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "io/file.h"
#include "models/family.h"

// Hugging Face's config.json.
namespace meshtrain::models {

/// What a "quantization_config" says of the tensors. It is often left over from a conversion, so
/// any of them may be plain.
struct HfQuantization {
  enum class Format : uint8_t { kPlain, kFp8, kMxfp4 };

  Format format = Format::kPlain;
  /// The rows and the columns that share a factor in FP8. If it is unset, a whole matrix does.
  std::optional<std::array<int64_t, 2>> block;
};

/// What a config.json describes.
struct HfModel {
  std::string family;
  ModelSizes sizes;
  std::optional<int64_t> eos_id;      ///< The first end token that lies in the vocabulary.
  int64_t context_length = 0;         ///< It is 0 if it is not known.
  std::vector<std::string> warnings;  ///< They name the settings that training leaves out.
  int64_t prediction_layers = 0;      ///< Layers for multi-token prediction follow the others.
  HfQuantization quantization;
  /// Rules that replace the family's, for tensors that this folder stores in another way.
  std::vector<HfName> tensor_names;
  /// What an export changes in the file, because it stores those tensors in the family's way.
  io::Values changes_on_export;
  bool is_multimodal = false;  ///< All else then describes the `text_config` of the file.
};

/// Reads the spellings of `transformers` 4 and 5, with their defaults. A setting that would change
/// the model's function, and that we lack, is refused by name.
HfModel read_hf_config(const io::Path& file, const std::vector<Family>& known);
/// Reads only the `quantization` of that.
HfQuantization read_hf_quantization(const io::Path& file);
/// Reads the text of a config.json, which `origin` names in errors. It takes two RoPE bases as
/// `transformers` 5 does, since a checkpoint may carry such a text.
HfModel parse_hf_config(std::string_view text, const std::string& origin,
                        const std::vector<Family>& known);
/// An `HfClass::read` for a class that ignores `layer_types`.
void read_window_of_all_layers(const HfFields& config, HfModel& model);
/// Returns the text of a config.json, and refuses one beyond all reasonable size.
std::string read_hf_config_text(const io::Path& file);
/// Returns the end tokens that a config.json or a generation_config.json lists.
std::vector<int64_t> hf_eos_ids(std::string_view text);
/// Adds an id to the end tokens of such a text, unless it is there.
void add_hf_eos_id(std::string& text, int64_t id);

/// What a config.json holds beside the sizes.
struct HfExtras {
  std::string dtype;
  int64_t context_length;
  std::optional<int64_t> bos_id;
  std::optional<int64_t> eos_id;
  std::optional<int64_t> pad_id;
};

/// Returns a new config.json. It refuses sizes that the family's config.json cannot express.
std::string format_hf_config(const Family& family, const ModelSizes& sizes, const HfExtras& extras);
/// Returns `imported` with only the settings changed in which `sizes` differs from it. Its token
/// ids stay, and its context never shrinks.
std::string update_hf_config(std::string_view imported, const Family& family,
                             const ModelSizes& sizes, const HfExtras& extras);

}  // namespace meshtrain::models
