#include "job/saving.h"

#include "checkpoint/hugging_face.h"
#include "checkpoint/model_state.h"
#include "checkpoint/multimodal.h"
#include "job/parse.h"
#include "job/saved_config.h"

namespace meshtrain::job {
namespace {

/// Returns the tensors that the model never sees rounded, by their names in a checkpoint.
std::set<std::string> always_in_float32(const nn::Model& model) {
  std::set<std::string> names;
  for (const nn::Buffer* buffer : model.buffers())
    names.insert(checkpoint::kModelPrefix + buffer->name());
  for (const nn::Parameter* parameter : model.parameters()) {
    if (parameter->dtype_for(at::kBFloat16) == at::kFloat)
      names.insert(checkpoint::kModelPrefix + parameter->name());
  }
  return names;
}

checkpoint::Retention saved_retention(const checkpoint::RunRecord& run, const io::Path& origin) {
  const Config saved = parse_saved_config(run.config, origin.string());
  return {.keep_every = saved.checkpoint.keep_every, .last_step = saved.run.steps};
}

/// A resume has loaded the checkpoint of `step`, and has passed over any later one for its damage.
std::map<int64_t, bool> undamaged_steps(const StartingPoint& start, int64_t step) {
  std::map<int64_t, bool> undamaged;
  for (const int64_t saved : start.saved_steps) {
    if (start.kind == StartingPoint::Kind::kResume && saved >= step)
      undamaged[saved] = saved == step;
  }
  return undamaged;
}

/// Reads this rank's share of a multimodal model's other tensors. They are the same in each of the
/// run's checkpoints, so any that is not damaged serves.
std::vector<checkpoint::Part> untrained_tensors(const JobSpec& spec, const parallel::Group& group,
                                                const Log& log) {
  const auto layout = checkpoint::MultimodalLayout::of(spec.attachments.model);
  if (!layout || !spec.checkpoints.saves()) return {};
  const StartingPoint& start = spec.start;
  if (start.kind == StartingPoint::Kind::kHuggingFace) {
    return layout->read_share(start.paths.front(), group.rank(), group.size());
  }
  for (const io::Path& path : start.paths) {
    try {
      checkpoint::Reader reader(path, start.storage);
      return layout->read_share(reader, group.rank(), group.size());
    } catch (const checkpoint::Damaged& damage) {
      if (path == start.paths.back()) throw;
      log.warn(damage.what(), ". Taking the untrained tensors from the checkpoint before it");
    }
  }
  return {};
}

}  // namespace

std::unique_ptr<checkpoint::Checkpointer> make_checkpointer(
    const JobSpec& spec, const RunState& state, const DumpFolder& folder, const nn::Model& model,
    checkpoint::TensorSource tensors, const parallel::Group& group, const Log& log) {
  const auto record = [&spec, &state, rank = group.rank()] {
    return checkpoint::RunRecord{.step = state.step,
                                 .tokens_seen = state.data.tokens_seen,
                                 .layout = spec.step.mesh.layout.describe(),
                                 .config = spec.config_text(),
                                 .data = spec.data.fingerprint,
                                 .history = rank == 0 ? history_of(state) : ""};
  };
  using checkpoint::Checkpointer;
  return std::make_unique<Checkpointer>(
      Checkpointer::Options{.keys = spec.checkpoints,
                            .folder = checkpoint_folder(*spec.resolved),
                            .last_step = spec.run.steps,
                            .saved_steps = spec.start.saved_steps_up_to(state.step),
                            .undamaged = undamaged_steps(spec.start, state.step),
                            .held_steps = [&state] { return state.held.steps(); },
                            .retention_of = saved_retention,
                            .check_ownership = [&folder] { folder.confirm_locks(); }},
      Checkpointer::Contents{.tensors = std::move(tensors),
                             .float32_weights = always_in_float32(model),
                             .record = record,
                             .files = spec.attachments.all(),
                             .constants = untrained_tensors(spec, group, log)},
      group, log);
}

void export_last_checkpoint(const JobSpec& spec, int64_t step, const Log& log) {
  if (!spec.checkpoints.saves() || !spec.checkpoints.last_save_in_hf) return;
  const checkpoint::CheckpointFolder folder = checkpoint_folder(*spec.resolved);
  checkpoint::Reader reader = folder.open(step);
  checkpoint::export_model(export_source(reader, spec.resolved->registry),
                           folder.export_path_of(step), {.dtype = spec.checkpoints.export_dtype});
  log.info("exported ", folder.export_path_of(step).string());
}

}  // namespace meshtrain::job
