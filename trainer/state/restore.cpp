#include "trainer/state/restore.h"

#include <algorithm>

#include "diagnostics/stopwatch.h"
#include "trainer/setup/registry.h"
#include "trainer/state/history.h"
#include "trainer/state/hugging_face.h"
#include "trainer/state/model_state.h"

namespace meshtrain::trainer {
namespace {

using Kind = StartingPoint::Kind;

bool has_optimizer(const checkpoint::Manifest& manifest) {
  return std::ranges::any_of(
      manifest.tensors, [](const auto& tensor) { return !tensor.first.starts_with(kModelPrefix); });
}

bool keeps_state(const Config& config, const nn::Model& model) {
  const auto optimizer = make_optimizer(config.optimizer);
  return std::ranges::any_of(model.parameters(), [&](const nn::Parameter* parameter) {
    return !parameter->is_frozen() && !optimizer->state_of(*parameter).empty();
  });
}

/// Whether it is the optimizer's state for a parameter that was frozen, and so has none saved.
bool was_frozen(const std::string& tensor, const optim::ParameterGroups& saved) {
  return tensor.starts_with(kOptimizerPrefix) &&
         optim::group_of(saved, tensor.substr(tensor.rfind('/') + 1)).frozen;
}

/// Whether `grad_norm` measures something else than it did before the checkpoint.
bool changes_gradient_norm(const Config& saved, const Config& config, const nn::Model& model) {
  const optim::ParameterGroups before = groups_of(saved.optimizer);
  const optim::ParameterGroups now = groups_of(config.optimizer);
  return saved.training.z_loss != config.training.z_loss ||
         saved.moe.balance_loss != config.moe.balance_loss ||
         std::ranges::any_of(model.parameters(), [&](const nn::Parameter* parameter) {
           return optim::group_of(before, parameter->name()).frozen !=
                  optim::group_of(now, parameter->name()).frozen;
         });
}

Progress load(const Job& job, const io::Path& path, const Engine& engine) {
  std::shared_ptr<checkpoint::Reader> opened = std::exchange(job.start.opened, nullptr);
  if (!opened || opened->folder() != path) opened = std::make_shared<checkpoint::Reader>(path);
  checkpoint::Reader& reader = *opened;
  const checkpoint::RunState& run = reader.manifest().run;
  const bool whole = job.start.restores_progress();
  // An optimizer without state leaves none in a whole checkpoint either.
  const bool is_rounded = std::ranges::any_of(reader.manifest().tensors, [](const auto& tensor) {
    return tensor.second.dtype != at::kFloat;
  });
  const bool lacks_state =
      !has_optimizer(reader.manifest()) && (is_rounded || keeps_state(job.config, engine.model()));
  if (whole && lacks_state && run.step < job.config.training.steps) {
    throw InputError(path.string(),
                     " holds only weights (checkpoint.last_save_model_only), so "
                     "training cannot go on from it. Resume an earlier checkpoint.load_step, or "
                     "start a new run from it with checkpoint.initial_load_path");
  }
  const StateParts parts = whole && has_optimizer(reader.manifest())
                               ? StateParts::kModelAndOptimizer
                               : StateParts::kModel;
  const int64_t stored_vocab_size = job.start.model ? job.start.model->sizes.vocab_size : 0;
  const Config saved = saved_config(reader, Registry::of(job.config));
  const optim::ParameterGroups saved_groups = groups_of(saved.optimizer);
  for (const auto& [name, tensor] : engine.state_dict(parts, StateUse::kLoad)) {
    if (was_frozen(name, saved_groups)) {
      tensor.local().zero_();  // a damaged checkpoint may have been read into it
      continue;
    }
    const parallel::Shape stored =
        whole ? tensor.spec().shape()
              : shape_with_vocabulary(name.substr(std::string_view(kModelPrefix).size()),
                                      tensor.spec().shape(), stored_vocab_size);
    reader.expect(name, stored);
    load_with_new_rows(tensor, stored[0],
                       std::bind_front(&checkpoint::Reader::read, &reader, name));
  }
  if (!whole) return {};
  Progress progress = progress_of(reader, saved);
  if (changes_gradient_norm(saved, job.config, engine.model())) progress.recent.start_afresh();
  return progress;
}

Progress load_first_valid(const Job& job, const Engine& engine, const parallel::Group& everyone,
                          const Log& log) {
  for (const io::Path& path : job.start.paths) {
    const Stopwatch loading;
    Progress progress;
    std::string damage;
    try {
      progress = load(job, path, engine);
    } catch (const checkpoint::Damaged& error) {
      damage = error.what();
    }
    damage = std::ranges::max(everyone.share(damage));
    if (damage.empty()) {
      log.info(job.start.restores_progress() ? "resumed from " : "loaded the weights of ",
               path.string(), " in ", fixed(loading.seconds(), 3), " s");
      return progress;
    }
    give_up_on(job.start, path, damage, log);
  }
  throw Error("there is no checkpoint to load");
}

}  // namespace

Progress restore(const Job& job, Engine& engine, const parallel::Group& everyone, const Log& log) {
  if (job.start.kind == Kind::kSeed) {
    engine.sharded().initialize(job.config.debug.seed);
    return {};
  }
  Progress progress;
  if (job.start.kind == Kind::kHuggingFace) {
    import_weights(job.start.paths.front(), job.config.model, engine.sharded().state_dict());
    log.info("loaded the weights of ", job.start.paths.front().string());
  } else {
    progress = load_first_valid(job, engine, everyone, log);
  }
  engine.sharded().weights_loaded();
  return progress;
}

}  // namespace meshtrain::trainer
