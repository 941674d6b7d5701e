// The export half of hugging_face.h.

#include <algorithm>

#include "checkpoint/hugging_face.h"
#include "checkpoint/index.h"
#include "checkpoint/model_state.h"
#include "checkpoint/multimodal.h"
#include "checkpoint/safetensors.h"
#include "io/json.h"
#include "models/hf_config.h"

namespace meshtrain::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHfConfig = "config.json";

std::optional<int64_t> pad_id_of(const data::TokenizerFiles& files,
                                 const data::Tokenizer& tokenizer) {
  if (!files.contains(data::kTokenizerConfig)) return std::nullopt;
  io::Json pad = io::parse_json(files.at(data::kTokenizerConfig))["pad_token"];
  for (const data::AddedToken& token : tokenizer.added_tokens()) {
    if ((pad.is_object() ? pad["content"] : pad) == token.content) return token.id;
  }
  return std::nullopt;
}

/// Takes `auto_map` out of a config.json if the code that it names was not to be had. The model
/// then loads in the class that it was trained as.
void forget_missing_code(data::TokenizerFiles& files) {
  io::Json config = io::parse_json(files.at(kHfConfig));
  const io::Json classes = config.value("auto_map", io::Json());
  const auto is_missing = [&](const io::Json& entry) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    const bool is_local = !name.empty() && name.find("--") == std::string::npos;
    return is_local && !files.contains(name.substr(0, name.rfind('.')) + ".py");
  };
  if (std::ranges::none_of(classes, is_missing)) return;
  config.erase("auto_map");
  files[kHfConfig] = config.dump(2) + "\n";
}

/// Returns all files but the weights, by their names.
data::TokenizerFiles small_files(const ExportSource& source, at::ScalarType dtype) {
  const Attachments& attached = source.attachments;
  const models::ModelSpec& model = source.model;
  const models::Family& family = *model.family;
  const auto tokenizer = data::Tokenizer::load_if_supported(attached.tokenizer, "the tokenizer");
  const std::optional<int64_t> eos_id = model.keys.eos_id;
  const auto imported = attached.model.find(kImportedConfig);
  // A multimodal folder has a type of its own.
  const std::string model_type = imported != attached.model.end()
                                     ? io::parse_json(imported->second).value("model_type", "")
                                     : family.hf_class(/*with_experts=*/false).model_type;
  data::TokenizerFiles files =
      data::with_tokenizer_class(attached.for_export(), eos_id, model_type);
  const models::HfExtras extras{
      .dtype = dtype_name(dtype),
      .context_length = std::max(source.seq_len, model.keys.context_length.value_or(0)),
      .bos_id = tokenizer ? tokenizer->bos_id() : std::nullopt,
      .eos_id = eos_id,
      .pad_id = tokenizer ? pad_id_of(files, *tokenizer) : std::nullopt};
  files[kHfConfig] = imported != attached.model.end()
                         ? models::update_hf_config(imported->second, family, model.sizes, extras)
                         : models::format_hf_config(family, model.sizes, extras);
  forget_missing_code(files);
  // Generation must stop at an end token that this run has brought in.
  if (eos_id && eos_id != (tokenizer ? tokenizer->eos_id() : std::nullopt) &&
      std::ranges::count(attached.eos_ids(), *eos_id) == 0) {
    for (const char* name : {kHfConfig, data::kGenerationConfig}) {
      if (files.contains(name)) models::add_hf_eos_id(files[name], *eos_id);
    }
  }
  return files;
}

using Readers = std::vector<Reader*>;

at::Tensor mean_of(const Readers& readers, const std::string& name) {
  at::Tensor sum = readers.front()->read_whole(name);
  if (readers.size() == 1) return sum;
  sum = sum.to(at::kDouble);
  for (size_t i = 1; i < readers.size(); ++i) sum.add_(readers[i]->read_whole(name));
  return sum.div_(std::ssize(readers)).to(at::kFloat);
}

[[noreturn]] void refuse_balancing_bias(const std::string& cause, const models::Family& family) {
  throw InputError(cause, ", but the ", family.hf_class(/*with_experts=*/true).model_type,
                   " of `transformers` has no balancing bias, so the model cannot be exported. ",
                   "Only one that has always had moe.bias_update_rate = 0 can");
}

/// One of our tensors, or one expert of it, and where it lies in a tensor of the export.
struct ExportedPart {
  models::HfLayout layout;
  std::function<at::Tensor()> values;
};

/// Returns a function that reads one expert. The stack is read for the first of its experts that
/// is asked for, and freed after its last.
std::function<at::Tensor()> expert_reader(const Readers& readers, const std::string& name,
                                          const std::shared_ptr<at::Tensor>& stack,
                                          int64_t expert) {
  return [&readers, name, stack, expert] {
    if (!stack->defined()) *stack = mean_of(readers, name);
    return (expert + 1 < stack->size(0) ? *stack : std::exchange(*stack, {}))[expert];
  };
}

/// Adds a part to the tensor of that name, which begins with its first part.
void add_part(std::vector<TensorToWrite>& tensors, std::map<std::string, size_t>& index_of,
              const std::string& name, const ExportedPart& part) {
  const auto [place, is_new] = index_of.emplace(name, tensors.size());
  if (is_new) tensors.push_back({.name = name, .shape = part.layout.stored_shape()});
  std::function<at::Tensor()>& values = tensors[place->second].values;
  values = [earlier = std::move(values), part] {
    return part.layout.write(part.values(), earlier ? earlier() : at::Tensor());
  };
}

std::vector<TensorToWrite> tensors_of(const Readers& readers, const models::ModelSpec& model) {
  const models::Family& family = *model.family;
  const auto built = model.build();
  const std::set<std::string> biases = balancing_biases(*built);
  // A balancing bias has steps far smaller than itself, which rounding would wipe out. A vector
  // that the model never sees rounded, such as a rate of decay, is as sensitive.
  std::set<std::string> unrounded = biases;
  for (const nn::Parameter* parameter : built->parameters()) {
    if (parameter->shape().size() == 1 && parameter->dtype_for(at::kBFloat16) == at::kFloat)
      unrounded.insert(parameter->name());
  }
  std::vector<TensorToWrite> tensors;
  std::map<std::string, size_t> index_of;
  for (const nn::Variable* variable : built->variables()) {
    const std::string ours = kModelPrefix + variable->name();
    for (const Reader* reader : readers) reader->expect(ours, variable->shape());
    const bool is_bias = biases.contains(variable->name());
    if (is_bias && models::hf_names_of(family.hf_names, variable->name()).empty()) {
      if (mean_of(readers, ours).any().item<bool>())
        refuse_balancing_bias(variable->name() + " is not zero", family);
      continue;
    }
    const models::HfName name = family.hf_name(variable->name());
    ExportedPart part{.layout = name.layout(variable->shape(), model.sizes),
                      .values = [&readers, ours] { return mean_of(readers, ours); }};
    const auto stack = std::make_shared<at::Tensor>();
    for (int64_t expert = 0; expert < (name.is_stack() ? variable->shape()[0] : 1); ++expert) {
      if (name.is_stack()) part.values = expert_reader(readers, ours, stack, expert);
      add_part(tensors, index_of, name.of_expert(expert), part);
    }
    if (unrounded.contains(variable->name())) tensors.back().dtype = at::kFloat;
  }
  return tensors;
}

void check_target(const io::Path& folder, const Attachments& attached, bool force) {
  if (fs::exists(folder) && !fs::is_directory(folder)) {
    throw InputError(folder.string(), " is a file; an export needs a folder");
  }
  if (fs::exists(folder / kIndexName)) {
    throw InputError(folder.string(),
                     " is a checkpoint, which an export would damage. Choose another folder");
  }
  const auto source = attached.model.find(kImportedFolder);
  if (!force && source != attached.model.end() && io::is_same_file(folder, source->second)) {
    throw InputError(folder.string(),
                     " holds the model that this run started from. Choose another ",
                     "folder, or give --force to replace it");
  }
}

/// Clears what is left of an earlier export, and a user's files that do not go with the new ones.
void clear_stale_files(const io::Path& folder, const data::TokenizerFiles& files,
                       bool has_tokenizer, const io::OutputRecord& earlier, io::Outputs& outputs) {
  const io::Path config = folder / kHfConfig;
  const bool replaces_their_model =
      fs::exists(config) && outputs.added().contains(config) && !earlier.lists(config);
  for (const std::string& name : data::tokenizer_file_names(folder)) {
    if (files.contains(name)) continue;
    const io::Path path = data::tokenizer_file_in(folder, name);
    const bool changes_ids = name == data::kTokenizerJson || name == data::kTokenizerConfig ||
                             name == "added_tokens.json" || name == "special_tokens_map.json";
    const bool steers_generation =
        name == data::kGenerationConfig || name.find("chat_template") != std::string::npos;
    const bool is_in_the_way = changes_ids || (steers_generation && replaces_their_model);
    // Where the checkpoint has no tokenizer, the folder's is the user's.
    if ((has_tokenizer && is_in_the_way) || earlier.lists(path)) outputs.clear(path);
  }
  for (const char* name : kAdapterFiles) outputs.clear(folder / name);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const io::Path& path = entry.path();
    if (!outputs.writes(path) && entry.is_regular_file() && earlier.lists(path))
      outputs.clear(path);
  }
}

/// An export that wrote each file beside its target left these when it was interrupted.
void remove_partial_files(const io::Path& folder, const data::TokenizerFiles& files) {
  const std::vector<io::Path> paths(fs::directory_iterator(folder), {});
  for (const io::Path& path : paths) {
    const auto parts = first_match(path.filename(), R"(^(.+)\.\d+\.partial$)");
    if (!parts.empty() && (files.contains(parts[1]) || is_safetensors_name(parts[1]))) {
      fs::remove(path);
    }
  }
}

void write_export(const ExportSource& source, const io::Path& folder,
                  const ExportSettings& settings) {
  const data::TokenizerFiles files = small_files(source, settings.dtype);
  std::vector<TensorToWrite> tensors = tensors_of(source.readers, source.model);
  if (const auto multimodal = MultimodalLayout::of(source.attachments.model)) {
    for (TensorToWrite& tensor : tensors) tensor.name = multimodal->name_of(tensor.name);
    std::ranges::move(multimodal->tensors_of(*source.readers.front()), std::back_inserter(tensors));
  }
  for (TensorToWrite& tensor : tensors) {
    tensor.values = [&settings, values = std::move(tensor.values)] {
      settings.check_for_stop();
      return values();
    };
  }
  const io::OutputRecord earlier(folder);
  io::Outputs outputs({.is_ours = [&](const io::Path& file) { return earlier.lists(file); },
                       .force = settings.force,
                       .keystone = folder / kHfConfig});
  for (const auto& [name, contents] : files)
    outputs.add(data::tokenizer_file_in(folder, name), contents);
  write_safetensors(folder, tensors, settings.dtype, settings.shard_bytes, outputs);
  clear_stale_files(folder, files, !source.attachments.tokenizer.empty(), earlier, outputs);
  earlier.renew(outputs);
  settings.check_for_stop();
  outputs.publish();
  remove_partial_files(folder, files);
}

}  // namespace

void check_export(const models::ModelSpec& model, const nn::Balancing& balancing, Reader* start) {
  const models::Family& family = *model.family;
  std::ignore = models::format_hf_config(family, model.sizes, {});
  const auto built = model.build();
  const std::set<std::string> biases = balancing_biases(*built);
  std::vector<std::string> left_out;
  for (const nn::Variable* variable : built->variables()) {
    const std::string& name = variable->name();
    if (biases.contains(name) && models::hf_names_of(family.hf_names, name).empty()) {
      left_out.push_back(name);
    } else {
      std::ignore = family.hf_name(name);
    }
  }
  for (const std::string& bias : left_out) {
    if (balancing.bias_rate > 0)
      refuse_balancing_bias(concat("moe.bias_update_rate is ", balancing.bias_rate), family);
    try {
      if (start != nullptr && start->read_whole(kModelPrefix + bias).any().item<bool>())
        refuse_balancing_bias(concat(bias, " is not zero in ", start->folder().string()), family);
    } catch (const Damaged&) {
      return;  // Loading finds the damage too, and falls back to an earlier checkpoint.
    }
  }
}

void export_model(const ExportSource& source, const io::Path& folder,
                  const ExportSettings& settings) {
  check_target(folder, source.attachments, settings.force);
  // A file whose sync has failed can only be written anew.
  io::with_retries([&] {
    try {
      write_export(source, folder, settings);
    } catch (const fs::filesystem_error& error) {
      if (io::is_transient(error.code().value())) throw io::StorageError(error.what());
      throw;
    }
  });
}

}  // namespace meshtrain::checkpoint
