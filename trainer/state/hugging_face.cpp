#include "trainer/state/hugging_face.h"

#include <set>

#include "checkpoint/safetensors.h"
#include "models/hf/config.h"
#include "trainer/state/starting_point.h"
#include "trainer/step/engine.h"

namespace meshtrain::trainer {
namespace {

namespace fs = std::filesystem;
using checkpoint::SafetensorsReader;

constexpr const char* kEmbedding = "tok_embeddings.weight";
constexpr const char* kHead = "output.weight";

std::vector<models::Family> with(const models::Family& family) {
  std::vector<models::Family> known = models::families();
  known.push_back(family);
  return known;
}

/// A tied model is stored under either name, and then serves for both.
models::HfName source_of(const std::string& parameter, const models::Family& family,
                         const SafetensorsReader& files, const io::Path& folder) {
  models::HfName name = family.hf_name(parameter);
  if (files.has(name.theirs) || (parameter != kHead && parameter != kEmbedding)) return name;
  const io::Path config = folder / "config.json";
  if (!fs::exists(config) || !models::read_hf_config(config, with(family)).sizes.tie_embeddings)
    return name;
  return family.hf_name(parameter == kHead ? kEmbedding : kHead);
}

void write_export(checkpoint::Reader& reader, const Config& config, const io::Path& folder,
                  ExportSettings settings) {
  const models::Family family = family_of(config.model);
  const models::ModelSizes sizes = sizes_of(config.model);
  const auto model = build_model(config.model);
  std::vector<checkpoint::TensorToWrite> tensors;
  for (const nn::Variable* parameter : model->variables()) {
    const models::HfName name = family.hf_name(parameter->name());
    reader.expect(kModelPrefix + name.ours, parameter->shape());
    const auto values = [&reader, &sizes, name] {
      const at::Tensor ours = reader.read_whole(kModelPrefix + name.ours);
      return name.rotary ? ours.index_select(
                               0, models::hf_rotary_rows(ours.size(0), sizes.head_dim).argsort())
                         : ours;
    };
    tensors.push_back({.name = name.theirs, .shape = parameter->shape(), .values = values});
  }
  checkpoint::write_safetensors(folder, tensors, settings.dtype, settings.shard_bytes);

  data::TokenizerFiles files = reader.attachments();
  const auto tokenizer = data::Tokenizer::load_if_supported(files, reader.folder().string());
  if (tokenizer) files = data::with_tokenizer_class(std::move(files), config.model.eos_id);
  for (const auto& [name, contents] : files) io::replace_file(folder / name, contents);
  const models::HfExtras extras{.dtype = checkpoint::dtype_name(settings.dtype),
                                .context_length = config.training.seq_len,
                                .bos_id = tokenizer ? tokenizer->bos_id() : std::nullopt,
                                .eos_id = config.model.eos_id};
  io::replace_file(folder / "config.json", models::format_hf_config(family, sizes, extras));
}

std::vector<io::Path> entries_of(const io::Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

bool holds_weights(const std::string& name) {
  return name.starts_with("model") &&
         (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json"));
}

}  // namespace

void check_import(const io::Path& folder, const Config::Model& model, const Log& log) {
  const SafetensorsReader files(folder);
  const models::Family family = family_of(model);
  const auto built = build_model(model);
  std::set<std::string> used;
  for (const nn::Variable* parameter : built->variables()) {
    const std::string name = source_of(parameter->name(), family, files, folder).theirs;
    files.expect(name, parameter->shape());
    used.insert(name);
  }
  for (const std::string& name : files.names()) {
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (std::ranges::none_of(family.hf_names, [&](const models::HfName& known) {
          return known.ours == kHead && known.theirs == name;
        })) {
      throw InputError(folder.string(), " has the tensor ", name, ", which this ", model.name,
                       " model has no place for. Check model.name and the sizes");
    }
    log.warn("model.tie_embeddings is true, so ", name, " of ", folder.string(), " is not loaded");
  }
}

void import_weights(const io::Path& folder, const Config::Model& model,
                    const parallel::StateDict& weights) {
  const SafetensorsReader files(folder);
  const models::Family family = family_of(model);
  for (const auto& [parameter, weight] : weights) {
    const models::HfName name = source_of(parameter, family, files, folder);
    files.expect(name.theirs, weight.spec().shape());
    const parallel::Box box = weight.box();
    if (box.numel() == 0) continue;
    at::Tensor source = files.map(name.theirs);
    for (int64_t dim = 1; dim < source.dim(); ++dim) {
      source = source.narrow(dim, box.offset[dim], box.size[dim]);
    }
    if (name.rotary) {
      const at::Tensor rows = models::hf_rotary_rows(source.size(0), sizes_of(model).head_dim);
      weight.local().copy_(source.index_select(0, rows.narrow(0, box.offset[0], box.size[0])));
    } else {
      weight.local().copy_(source.narrow(0, box.offset[0], box.size[0]));
    }
  }
}

void check_export(const Config::Model& model) {
  const models::Family family = family_of(model);
  const auto built = build_model(model);
  for (const nn::Variable* variable : built->variables())
    std::ignore = family.hf_name(variable->name());
}

void export_checkpoint(checkpoint::Reader& reader, const io::Path& folder, ExportSettings settings,
                       const Registry& registry) {
  const Config config = saved_config(reader, registry);
  check_export(config.model);
  if (fs::exists(folder) && !fs::is_directory(folder)) {
    throw InputError(folder.string(), " is a file; an export needs a folder");
  }
  const bool is_new = !fs::exists(folder);
  const io::Path draft = folder / ".draft";
  fs::remove_all(draft);
  io::make_folder(draft);
  try {
    write_export(reader, config, draft, settings);
  } catch (...) {
    fs::remove_all(is_new ? folder : draft);
    throw;
  }
  // Weights that were split otherwise would be loaded in place of the new ones.
  for (const io::Path& path : entries_of(folder)) {
    if (holds_weights(path.filename().string())) fs::remove(path);
  }
  // So would another tokenizer's files. Where the checkpoint has none, they are the user's.
  if (const data::TokenizerFiles files = reader.attachments(); !files.empty()) {
    data::remove_other_tokenizer_files(files, folder);
  }
  for (const io::Path& path : entries_of(draft)) fs::rename(path, folder / path.filename());
  fs::remove(draft);
  io::sync_folder(folder);
}

}  // namespace meshtrain::trainer
