#include "job/restore.h"

#include <algorithm>
#include <limits>

#include "checkpoint/hugging_face.h"
#include "checkpoint/model_state.h"
#include "diagnostics/stopwatch.h"
#include "job/saved_config.h"

namespace meshtrain::job {
namespace {

using checkpoint::kModelPrefix;

bool has_optimizer(const checkpoint::Manifest& manifest) {
  return std::ranges::any_of(manifest.tensors, [](const auto& tensor) {
    return tensor.first.starts_with(checkpoint::kOptimizerPrefix);
  });
}

bool keeps_state(const optim::OptimizerSpec& spec, const nn::Model& model) {
  const auto optimizer = spec.make();
  return std::ranges::any_of(model.parameters(), [&](const nn::Parameter* parameter) {
    return !parameter->is_frozen() && !optimizer->state_of(*parameter).empty();
  });
}

void check_can_go_on(const JobSpec& spec, const nn::Model& model,
                     const checkpoint::Reader& reader) {
  const checkpoint::Manifest& manifest = reader.manifest();
  if (has_optimizer(manifest) || manifest.run.step >= spec.run.steps) return;
  const bool is_rounded = std::ranges::any_of(manifest.tensors, [](const auto& tensor) {
    return tensor.first.starts_with(kModelPrefix) && tensor.second.dtype != at::kFloat;
  });
  // An optimizer without state leaves none in a full checkpoint either.
  if (!is_rounded && !keeps_state(spec.step.optimizer, model)) return;
  throw InputError(reader.folder().string(),
                   " holds only weights (checkpoint.last_save_model_only), so "
                   "training cannot go on from it. Resume an earlier checkpoint.load_step, or "
                   "start a new run from it with checkpoint.initial_load_path");
}

/// Whether a tensor is the optimizer's state for a parameter that was frozen, and so has none
/// saved.
bool was_frozen(const std::string& tensor, const optim::ParameterGroups& saved) {
  return tensor.starts_with(checkpoint::kOptimizerPrefix) &&
         optim::group_of(saved, tensor.substr(tensor.rfind('/') + 1)).frozen;
}

/// Whether `grad_norm` measures something else than it did before the checkpoint.
bool changes_gradient_norm(const Config& saved, const Config& config, const nn::Model& model) {
  const optim::ParameterGroups before = optim::groups_of(saved.optimizer);
  const optim::ParameterGroups now = optim::groups_of(config.optimizer);
  return saved.loss.z_loss != config.loss.z_loss ||
         saved.loss.balance_loss != config.loss.balance_loss ||
         std::ranges::any_of(model.parameters(), [&](const nn::Parameter* parameter) {
           return optim::group_of(before, parameter->name()).frozen !=
                  optim::group_of(now, parameter->name()).frozen;
         });
}

void load_tensor(checkpoint::Reader& reader, const std::string& name,
                 const parallel::DTensor& tensor, const parallel::Shape& stored) {
  reader.expect(name, stored);
  checkpoint::load_with_new_rows(tensor, stored[0],
                                 std::bind_front(&checkpoint::Reader::read, &reader, name));
}

/// The checkpoint's vocabulary may be smaller than the model's.
void load_weights(const StartingPoint& start, checkpoint::Reader& reader,
                  const parallel::StateDict& tensors) {
  const int64_t vocab_size = start.model ? start.model->sizes.vocab_size : 0;
  for (const auto& [name, tensor] : tensors) {
    if (!name.starts_with(kModelPrefix)) continue;
    const std::string variable = name.substr(std::string_view(kModelPrefix).size());
    load_tensor(reader, name, tensor,
                checkpoint::shape_with_vocabulary(variable, tensor.spec().shape(), vocab_size));
  }
}

RunState load_all(const JobSpec& spec, const nn::Model& model, checkpoint::Reader& reader,
                  const parallel::StateDict& tensors) {
  check_can_go_on(spec, model, reader);
  const Config saved = saved_config(reader, spec.resolved->registry);
  const optim::ParameterGroups saved_groups = optim::groups_of(saved.optimizer);
  const bool loads_optimizer = has_optimizer(reader.manifest());
  for (const auto& [name, tensor] : tensors) {
    if (!loads_optimizer && !name.starts_with(kModelPrefix)) continue;
    if (was_frozen(name, saved_groups)) {
      tensor.local().zero_();  // A damaged checkpoint may have been read into it.
    } else {
      load_tensor(reader, name, tensor, tensor.spec().shape());
    }
  }
  RunState state = saved_state(reader, saved);
  if (changes_gradient_norm(saved, *spec.resolved, model)) state.recent.start_afresh();
  return state;
}

RunState load_first_undamaged(const JobSpec& spec, const nn::Model& model,
                              const parallel::StateDict& tensors,
                              const parallel::Group& world_group, const Log& log) {
  const StartingPoint& start = spec.start;
  for (const io::Path& path : start.paths) {
    const Stopwatch loading;
    RunState state;
    std::string damage;
    try {
      std::shared_ptr<checkpoint::Reader> reader = std::exchange(start.opened, nullptr);
      if (!reader) reader = std::make_shared<checkpoint::Reader>(path, start.storage);
      if (start.restores_state()) {
        state = load_all(spec, model, *reader, tensors);
      } else {
        load_weights(start, *reader, tensors);
      }
    } catch (const checkpoint::Damaged& error) {
      damage = error.what();
    }
    damage = std::ranges::max(world_group.share(damage));
    if (damage.empty()) {
      log.info(start.restores_state() ? "resumed from " : "loaded the weights of ", path.string(),
               " in ", fixed(loading.seconds(), 3), " s");
      return state;
    }
    start.fall_back_from(path, damage, log);
  }
  throw Error("there is no checkpoint to load");
}

/// The first attempt to get past a spike may not be the last, nor go back far enough. So a rollback
/// holds its checkpoint, and the one before.
void hold_way_back(const StartingPoint& start, RunState& state) {
  const std::vector<int64_t> steps = start.saved_steps_up_to(state.step);
  const double loss = state.recent.loss_level().value_or(std::numeric_limits<double>::max());
  if (steps.size() > 1) state.held.hold({.step = steps[1], .loss = loss});
  state.held.hold({.step = state.step, .loss = loss});
}

}  // namespace

RunState restore(const JobSpec& spec, const nn::Model& model, parallel::ShardedModel& sharded,
                 const parallel::StateDict& tensors, const parallel::Group& world_group,
                 const Log& log) {
  const StartingPoint& start = spec.start;
  RunState state;
  if (start.kind == StartingPoint::Kind::kSeed) {
    sharded.initialize(spec.step.compute.seed);
  } else if (start.kind == StartingPoint::Kind::kHuggingFace) {
    checkpoint::import_weights(start.paths.front(), spec.step.model, sharded.state_dict());
    log.info("loaded the weights of ", start.paths.front().string());
    sharded.weights_loaded();
  } else {
    state = load_first_undamaged(spec, model, tensors, world_group, log);
    sharded.weights_loaded();
  }
  // Damage may have led to an earlier checkpoint than `resolve_job` saw, so the schedule is joined
  // to the saved one here. Any warning about it has been logged there.
  state.schedule = state.schedule && state.step > 0
                       ? optim::resume_schedule(spec.schedule, *state.schedule, state.step,
                                                state.step < spec.run.steps, {})
                       : spec.schedule;
  if (!start.resumes()) state.held = {};
  if (start.resumes() && spec.checkpoints.load_step == state.step) hold_way_back(start, state);
  return state;
}

}  // namespace meshtrain::job
