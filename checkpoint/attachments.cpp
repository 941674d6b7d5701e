#include "checkpoint/attachments.h"

#include <algorithm>

#include "checkpoint/multimodal.h"
#include "io/hash.h"
#include "io/json.h"
#include "models/hf_config.h"

namespace meshtrain::checkpoint {
namespace {

namespace fs = std::filesystem;

// In a checkpoint, each file of `Attachments::model` but the generation settings has this prefix.
constexpr std::string_view kImportedPrefix = "imported_";
constexpr const char* kCodePrefix = "imported_code.";
constexpr const char* kProcessorPrefix = "imported_processor.";

/// The prefix names the vocabulary, so that a run with another one exports none of these files.
std::string prefix_for_files_of(const data::TokenizerFiles& tokenizer) {
  std::string_view vocabulary;
  for (const char* name : {"vocab.json", data::kSentencePieceModel, data::kTokenizerJson}) {
    if (tokenizer.contains(name)) vocabulary = tokenizer.at(name);
  }
  return concat(kImportedPrefix, "tokenizer-", io::to_hex(io::hash(vocabulary)), ".");
}

bool names_custom_code(const data::TokenizerFiles& files, const char* name) {
  return files.contains(name) && io::parse_json_or_null(files.at(name)).contains("auto_map");
}

/// `readers` is the code and the settings, which may name a vocabulary in any way. Nothing else is
/// taken, since the folder may also hold a user's data.
bool belongs_to_tokenizer(const std::string& name, const std::string& readers) {
  if (name == "config.json" || name.starts_with("pytorch_model") ||
      io::has_extension(name, {".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack"}) ||
      name.find(".safetensors") != std::string::npos ||
      name.find(".earlier-") != std::string::npos) {
    return false;
  }
  const auto is_quoted = [&](char quote) {
    return readers.find(quote + name + quote) != std::string::npos;
  };
  return name.starts_with("tokenizer.") || name.starts_with("vocab.") || name == "tekken.json" ||
         io::has_extension(name, {".model", ".tiktoken", ".spm"}) || is_quoted('"') ||
         is_quoted('\'');
}

/// Adds the folder's files that only `transformers` reads.
void add_unread_files(const io::Path& folder, Attachments& files) {
  const auto read = [&](const std::string& name) {
    return io::read_file(folder / name, int64_t{256} << 20, "a model's code or tokenizer");
  };
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (entry.is_regular_file() && !name.starts_with('.') && !files.tokenizer.contains(name) &&
        !files.model.contains(name)) {
      names.push_back(name);
    }
  }
  const bool needs_code = files.lacks_custom_code();
  const auto settings = files.tokenizer.find(data::kTokenizerConfig);
  std::string readers = settings == files.tokenizer.end() ? "" : settings->second;
  for (const std::string& name : names) {
    if (needs_code && name.ends_with(".py"))
      readers += files.model[kCodePrefix + name] = read(name);
  }
  const std::string prefix = prefix_for_files_of(files.tokenizer);
  for (const std::string& name : names) {
    if (!name.ends_with(".py") && belongs_to_tokenizer(name, readers))
      files.model[prefix + name] = read(name);
  }
}

/// Adds what a multimodal folder needs beside its text model.
void add_multimodal_files(const io::Path& folder, Attachments& files) {
  const std::optional<MultimodalLayout> layout = MultimodalLayout::of_folder(folder);
  if (!layout) return;
  layout->attach_to(files.model);
  for (const char* name :
       {"processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"}) {
    if (fs::exists(folder / name))
      files.model[concat(kProcessorPrefix, name)] = models::read_hf_config_text(folder / name);
  }
}

void refuse_adapter(const io::Path& folder) {
  for (const char* name : kAdapterFiles) {
    if (!fs::exists(folder / name)) continue;
    throw InputError((folder / name).string(), " belongs to a PEFT adapter, which meshtrain does ",
                     "not apply. Merge it into the weights, with merge_and_unload() and ",
                     "save_pretrained() to a new folder, or move it away to take the base model");
  }
}

}  // namespace

Attachments Attachments::of(Reader& reader) {
  Attachments files{.tokenizer = reader.attachments()};
  if (!files.tokenizer.contains(kImportedConfig)) return files;
  for (auto file = files.tokenizer.begin(); file != files.tokenizer.end();) {
    const auto current = file++;
    if (current->first.starts_with(kImportedPrefix))
      files.model.insert(files.tokenizer.extract(current));
  }
  if (const auto found = files.tokenizer.find(data::kGenerationConfig);
      found != files.tokenizer.end()) {
    files.model.insert(*found);
    if (files.tokenizer.size() == 1) files.tokenizer.clear();
  }
  return files;
}

Attachments Attachments::of_hugging_face(const io::Path& folder) {
  refuse_adapter(folder);
  Attachments files{.tokenizer = data::read_tokenizer_files(folder)};
  if (!std::filesystem::exists(folder / "config.json")) return files;
  files.model[kImportedConfig] = models::read_hf_config_text(folder / "config.json");
  files.model[kImportedFolder] = std::filesystem::canonical(folder);
  if (const io::Path path = folder / data::kGenerationConfig; std::filesystem::exists(path)) {
    files.model[data::kGenerationConfig] = models::read_hf_config_text(path);
  }
  add_unread_files(folder, files);
  add_multimodal_files(folder, files);
  return files;
}

bool Attachments::lacks_custom_code() const {
  const auto is_code = [](const auto& file) { return file.first.starts_with(kCodePrefix); };
  return (names_custom_code(model, kImportedConfig) ||
          names_custom_code(tokenizer, data::kTokenizerConfig)) &&
         std::ranges::none_of(model, is_code);
}

data::TokenizerFiles Attachments::for_export() const {
  data::TokenizerFiles files = tokenizer;
  for (const std::string& prefix :
       {std::string(kCodePrefix), std::string(kProcessorPrefix), prefix_for_files_of(tokenizer)}) {
    for (const auto& [name, contents] : model) {
      if (name.starts_with(prefix)) files.emplace(name.substr(prefix.size()), contents);
    }
  }
  if (const auto found = model.find(data::kGenerationConfig); found != model.end())
    files[found->first] = found->second;
  return files;
}

data::TokenizerFiles Attachments::all() const {
  data::TokenizerFiles files = model;
  files.insert(tokenizer.begin(), tokenizer.end());
  return files;
}

std::vector<int64_t> Attachments::eos_ids() const {
  std::vector<int64_t> ids;
  for (const auto& [name, contents] : all()) {
    if (name != kImportedConfig && name != data::kGenerationConfig) continue;
    for (const int64_t id : models::hf_eos_ids(contents)) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  }
  return ids;
}

}  // namespace meshtrain::checkpoint
