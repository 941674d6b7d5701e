#include "job/resumed_config.h"

#include <algorithm>
#include <ranges>

#include "job/format.h"

namespace meshtrain::job {
namespace {

/// Returns whether a key decides which weights come out of a run. The data is judged by its tokens
/// instead of its keys, and the layout only rounds differently.
bool decides_weights(const std::string& key) {
  const std::set<std::string> others{"model.attention_backend",
                                     "model.context_length",
                                     "model.flavor",
                                     "model.hf_assets_path",
                                     "model.tokenizer_path",
                                     "training.dataset_path",
                                     "training.local_batch_size",
                                     "training.skip_bad_documents",
                                     "training.sources",
                                     "training.steps",
                                     "training.table_quoting",
                                     "training.text_field",
                                     "training.token_cache",
                                     "training.token_dtype",
                                     "training.stop_after_skipped_steps"};
  const std::set<std::string> sections{"model", "training", "optimizer", "lr_scheduler", "moe"};
  return key == "debug.seed" || (sections.contains(io::section_of(key)) && !others.contains(key));
}

/// Returns what a `global_batch_size` of -1 means for a run that goes on from a checkpoint.
int64_t batch_size_to_keep(const data::DataKeys& training, const data::DataKeys& saved,
                           int64_t step) {
  const bool stages_set_it = std::ranges::any_of(training.stages, [&](const data::Stage& stage) {
    return stage.from_step <= step && stage.global_batch_size;
  });
  return stages_set_it ? saved.global_batch_size : batch_size_at(saved, step);
}

/// `trained_with` says what the checkpoint had, as in "other data".
[[noreturn]] void refuse_change_to_finished_run(const std::string& trained_with,
                                                const StartingPoint& start) {
  throw InputError(start.paths.front().string(), " was trained with ", trained_with,
                   ", and no step is left to train. For a new run, choose another ",
                   "job.dump_folder. To go on with the change, raise training.steps above ",
                   start.state.step);
}

void check_rate_stays_positive(const StartingPoint& start, const Config& config) {
  const optim::Schedule schedule = planned_schedule(config);
  const int64_t done = start.state.step;
  const int64_t steps = config.run.steps;
  if (done >= steps || schedule.peak_lr == 0 || schedule.lr_at(steps) > 0) return;
  // A stored run that was started with such a schedule resumes as it would have.
  if (start.resumes() && start.saved_config && start.saved_config->run.steps >= steps &&
      planned_schedule(*start.saved_config) == schedule) {
    return;
  }
  const int64_t last_useful = *std::ranges::partition_point(
      std::views::iota(done, steps), [&](int64_t step) { return schedule.lr_at(step + 1) > 0; });
  throw InputError("the learning rate would be 0 from step ", last_useful + 1,
                   " on, since lr_scheduler.total_steps is ", schedule.total_steps,
                   " and training.steps is ", steps, ". Raise the first, and set ",
                   "lr_scheduler.rewarmup_steps if the decay has begun");
}

}  // namespace

Config with_inherited_keys(Config config, const StartingPoint& start) {
  const auto inherit = [&](const char* key, auto& value, auto saved) {
    if (!config.given.contains(key)) value = saved;
  };
  inherit("model.document_mask", config.model.document_mask, start.document_mask);
  if (!start.saved_config) return config;
  const Config& saved = *start.saved_config;
  inherit("debug.seed", config.compute.seed, saved.compute.seed);
  inherit("training.shuffle", config.data.shuffle, saved.data.shuffle);
  if (config.data.global_batch_size == -1) {
    config.data.global_batch_size = batch_size_to_keep(config.data, saved.data, start.state.step);
  }
  if (!start.resumes()) return config;
  inherit("checkpoint.keep_latest_k", config.checkpoint.keep_latest_k,
          saved.checkpoint.keep_latest_k);
  inherit("checkpoint.keep_every", config.checkpoint.keep_every, saved.checkpoint.keep_every);
  // A run's validation losses can be compared only at one length.
  if (!config.validation.seq_len && saved.validation.enable &&
      saved.validation.seq_len.value_or(saved.data.seq_len) != saved.data.seq_len) {
    config.validation.seq_len = saved.validation.seq_len;
  }
  return config;
}

void check_changes(const Config& config, const StartingPoint& start, const Log& log) {
  if (!start.saved_config) return;
  const Config& saved = *start.saved_config;
  const int64_t step = start.state.step;
  const std::vector<io::KeyDifference> changes = differences(saved, config);
  const auto decisive = std::ranges::find_if(changes, decides_weights, &io::KeyDifference::key);
  if (step >= config.run.steps && decisive != changes.end()) {
    refuse_change_to_finished_run(
        concat(decisive->key, " = ", decisive->first, ", not ", decisive->second), start);
  }
  for (const auto& [key, before, now] : changes) {
    log.info("changed since the checkpoint: ", key, " was ", before, ", is ", now);
  }
  warn_of_overruled_changes(saved.data, config.data, step + 1, log);
  check_skips_lie_ahead(saved.data, config.data, start.state.data, step);
}

bool trains_alike(const Config& first, const Config& second) {
  return first.run.steps == second.run.steps &&
         std::ranges::none_of(differences(first, second), decides_weights, &io::KeyDifference::key);
}

void check_same_optimizer(const Config& config, const StartingPoint& start) {
  if (!start.saved_config || start.saved_config->optimizer.name == config.optimizer.name) return;
  const std::string& saved = start.saved_config->optimizer.name;
  throw InputError(
      "optimizer.name is \"", config.optimizer.name, "\", but ", start.paths.front().string(),
      " was trained with ", saved, ", whose state does not carry over. Go on with ", saved,
      ", or start from its weights alone: set checkpoint.initial_load_path to ",
      "it, with checkpoint.initial_load_model_only = true and another job.dump_folder");
}

optim::Schedule planned_schedule(const Config& config) {
  return optim::schedule_of(config.schedule, config.optimizer.lr, config.run.steps);
}

void check_schedule(const Config& config, const StartingPoint& start, const Log& log) {
  check_rate_stays_positive(start, config);
  const RunState& state = start.state;
  if (state.schedule && state.step > 0) {
    optim::resume_schedule(planned_schedule(config), *state.schedule, state.step,
                           state.step < config.run.steps, log);
  } else if (config.schedule.rewarmup_steps > 0 && (config.checkpoint.initial_load_in_hf ||
                                                    !config.checkpoint.initial_load_path.empty())) {
    log.warn(
        "lr_scheduler.rewarmup_steps has no effect, since this run takes only weights and starts "
        "at step 1. lr_scheduler.warmup_steps warms it up");
  }
  if (config.schedule.decay_steps && config.schedule.decay_ratio)
    log.warn("lr_scheduler.decay_steps is set, so lr_scheduler.decay_ratio is ignored");
}

void check_same_data(const Config& config, const StartingPoint& start, const data::DataSpec& data) {
  if (start.state.step >= config.run.steps && !start.data_fingerprint.empty() &&
      start.data_fingerprint != data.fingerprint) {
    refuse_change_to_finished_run("other data", start);
  }
  data::check_sources_kept_their_tokens(data, start.state.data, start.state.step);
}

}  // namespace meshtrain::job
