#include "job/starting_point.h"

#include <algorithm>

#include "job/rollback.h"
#include "job/saved_config.h"
#include "models/hf_config.h"
#include "optim/optimizer_spec.h"

namespace meshtrain::job {
namespace {

using Kind = StartingPoint::Kind;

void describe_checkpoint(StartingPoint& start, const Registry& registry) {
  start.opened = std::make_shared<checkpoint::Reader>(start.paths.front(), start.storage);
  checkpoint::Reader& reader = *start.opened;
  const Config saved = saved_config(reader, registry);
  start.attachments = saved_attachments(reader, saved);
  start.eos_id = saved.model.eos_id;
  start.document_mask = saved.model.document_mask;
  start.model = models::StoredModel{
      .family = saved.model.name,
      .sizes = saved_model(saved).sizes,
      .origin = "the checkpoint " + reader.folder().string(),
      .context_length = std::max(saved.data.seq_len, saved.model.context_length.value_or(0))};
  if (!start.restores_state()) return;
  start.saved_config = std::make_shared<const Config>(saved);
  start.saved_groups = optim::groups_of(saved.optimizer);
  start.data_fingerprint = reader.manifest().run.data;
  start.state = saved_state(reader, saved);
}

/// Describes the first of `start.paths` whose index and small files are not damaged.
StartingPoint from_checkpoints(StartingPoint start, const Registry& registry, const Log& log) {
  while (true) {
    try {
      describe_checkpoint(start, registry);
      return start;
    } catch (const checkpoint::Damaged& damage) {
      start.fall_back_from(start.paths.front(), damage.what(), log);
      start.paths.erase(start.paths.begin());
    }
  }
}

StartingPoint from_hugging_face(const Config& config, const Log& log) {
  const io::Path folder = config.initial_weights();
  if (!std::filesystem::is_directory(folder)) {
    throw InputError(
        "checkpoint.initial_load_in_hf is true, so checkpoint.initial_load_path must be "
        "a folder with .safetensors files. \"",
        folder.string(), "\" is not a folder");
  }
  if (!config.checkpoint.initial_load_model_only) {
    throw InputError(
        "checkpoint.initial_load_model_only must be true with initial_load_in_hf: a "
        "Hugging Face folder holds only weights");
  }
  StartingPoint start{.kind = Kind::kHuggingFace,
                      .paths = {folder},
                      .attachments = checkpoint::Attachments::of_hugging_face(folder)};
  if (const io::Path file = folder / "config.json"; std::filesystem::exists(file)) {
    // Of two families that have the folder's class, the one that the config names comes first.
    std::vector<models::Family> families = config.registry.families;
    std::ranges::stable_partition(families, [&](const models::Family& family) {
      return lowercase(family.name) == lowercase(config.model.name);
    });
    const models::HfModel model = models::read_hf_config(file, families);
    start.eos_id = model.eos_id;
    start.model = models::StoredModel{.family = model.family,
                                      .sizes = model.sizes,
                                      .origin = file.string(),
                                      .context_length = model.context_length};
    for (const std::string& warning : model.warnings) log.warn(warning);
  }
  return start;
}

}  // namespace

StartingPoint find_starting_point(const Config& config, const Log& log) {
  const checkpoint::CheckpointFolder folder = checkpoint_folder(config);
  const std::vector<int64_t> steps =
      config.checkpoint.enable ? folder.steps() : std::vector<int64_t>();
  const bool goes_back = rolls_back(config, steps, log);
  if (!steps.empty()) {
    StartingPoint start{.kind = goes_back ? Kind::kResumeChosen : Kind::kResume,
                        .storage = config.checkpoint.storage,
                        .saved_steps = steps,
                        .rollback_settings = rollback_settings(config)};
    for (const int64_t step : steps) {
      if (!goes_back || step == config.checkpoint.load_step)
        start.paths.push_back(folder.path_of(step));
    }
    return from_checkpoints(std::move(start), config.registry, log);
  }
  if (config.checkpoint.initial_load_in_hf) return from_hugging_face(config, log);
  const io::Path path = config.checkpoint.initial_load_path;
  if (path.empty()) return {};
  if (!std::filesystem::exists(path)) {
    throw InputError("checkpoint.initial_load_path is ", path, ", which does not exist");
  }
  if (std::filesystem::exists(path / "config.json")) {
    throw InputError("checkpoint.initial_load_path is ", path,
                     ", a Hugging Face folder. Set checkpoint.initial_load_in_hf = true");
  }
  const Kind kind = config.checkpoint.initial_load_model_only ? Kind::kWeights : Kind::kContinue;
  return from_checkpoints({.kind = kind, .paths = {checkpoint::find_checkpoint(path)}},
                          config.registry, log);
}

std::vector<int64_t> StartingPoint::saved_steps_up_to(int64_t step) const {
  std::vector<int64_t> steps = saved_steps;
  std::erase_if(steps, [&](int64_t saved) { return saved > step; });
  return steps;
}

void StartingPoint::fall_back_from(const io::Path& path, const std::string& damage,
                                   const Log& log) const {
  if (path != paths.back()) {
    log.warn(damage, ". Falling back to the checkpoint before ", path.filename().string());
    return;
  }
  if (kind != Kind::kResume) throw checkpoint::Damaged(damage);
  throw checkpoint::Damaged(damage,
                            ". There is no other checkpoint to fall back to. Restore the "
                            "file, or move ",
                            path.parent_path().string(), " away to start over");
}

}  // namespace meshtrain::job
