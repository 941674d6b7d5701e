#pragma once

#include <array>
#include <vector>

#include "checkpoint/reader.h"
#include "data/tokenizers/tokenizer.h"

namespace meshtrain::checkpoint {

/// The name of an imported model's config.json, which would make a checkpoint look like a Hugging
/// Face folder if it kept its name.
constexpr const char* kImportedConfig = "imported_config.json";
/// This file holds the absolute path of the imported folder, which no export may replace unasked.
constexpr const char* kImportedFolder = "imported_from.txt";
/// The files of a PEFT adapter.
constexpr std::array kAdapterFiles{"adapter_config.json", "adapter_model.safetensors",
                                   "adapter_model.bin"};

/// The small files that travel with the weights, from an import through checkpoints to an export.
struct Attachments {
  static Attachments of(Reader& reader);
  /// Refuses a folder with an adapter, which `transformers` would apply to the weights.
  static Attachments of_hugging_face(const io::Path& folder);

  /// Returns the files by their names in a checkpoint.
  [[nodiscard]] data::TokenizerFiles all() const;
  /// Returns the files by their names in a Hugging Face folder, without the config.
  [[nodiscard]] data::TokenizerFiles for_export() const;
  /// Returns the end tokens that the imported config and the generation settings list.
  [[nodiscard]] std::vector<int64_t> eos_ids() const;
  /// Whether the imported model or its tokenizer names custom code that is not among the files.
  [[nodiscard]] bool lacks_custom_code() const;

  data::TokenizerFiles tokenizer;
  /// Holds `kImportedConfig`, `kImportedFolder`, generation_config.json, and the imported files
  /// that only `transformers` reads: the model's custom code, and further files of its tokenizer.
  /// A multimodal model also has its processor's settings, and its `MultimodalLayout`.
  data::TokenizerFiles model;
};

}  // namespace meshtrain::checkpoint
