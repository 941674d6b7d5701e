#include "job/resolve.h"

#include <unistd.h>

#include <cstdlib>

#include "checkpoint/hugging_face.h"
#include "checkpoint/model_state.h"
#include "device/gpu.h"
#include "job/data_options.h"
#include "job/dump_folder.h"
#include "job/format.h"
#include "job/pipeline_plan.h"
#include "job/resumed_config.h"
#include "job/tokenizer_choice.h"

namespace meshtrain::job {
namespace {

namespace fs = std::filesystem;
using Kind = StartingPoint::Kind;

/// The messages leave the address out, since it may hold a password.
void check_mlflow_uri(const std::string& uri) {
  if (uri.find('@') != std::string::npos || uri.find('?') != std::string::npos) {
    throw InputError("metrics.mlflow_uri may hold no credentials, since the config is saved. Give ",
                     "them in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or in ",
                     "MLFLOW_TRACKING_TOKEN");
  }
  if (uri.empty() || lowercase(uri).starts_with("http://") ||
      lowercase(uri).starts_with("https://"))
    return;
  throw InputError("metrics.mlflow_uri must start with http:// or https://. For a folder or a ",
                   "database, put `mlflow server` in front of it");
}

void check_paths(const Config& config) {
  io::refuse_url(config.run.dump_folder, "job.dump_folder");
  io::refuse_url(config.checkpoint.folder, "checkpoint.folder");
  io::refuse_url(config.checkpoint.initial_load_path, "checkpoint.initial_load_path");
  io::refuse_url(config.metrics.save_tb_folder, "metrics.save_tb_folder");
  io::refuse_url(config.profiling.save_traces_folder, "profiling.save_traces_folder");
  io::refuse_url(config.profiling.save_memory_snapshot_folder,
                 "profiling.save_memory_snapshot_folder");
  io::refuse_url(config.data.token_cache, "training.token_cache");
  io::Path existing = fs::absolute(config.run.dump_folder);
  while (!fs::exists(existing)) existing = existing.parent_path();
  if (!fs::is_directory(existing) || ::access(existing.c_str(), W_OK) != 0) {
    throw InputError("job.dump_folder is \"", config.run.dump_folder, "\", but ", existing.string(),
                     " is not a folder that can be written to");
  }
}

/// A run that takes only the weights may grow the vocabulary, and an import may tie or untie the
/// head.
void check_fits_start(const models::ModelSpec& model, const StartingPoint& start,
                      models::StoredModel stored, const Log& log) {
  const models::ModelSizes& sizes = model.sizes;
  if (!start.restores_state() && sizes.vocab_size > stored.sizes.vocab_size) {
    log.warn("model.vocab_size is ", sizes.vocab_size, " here and ", stored.sizes.vocab_size,
             " in ", stored.origin,
             ", so the embedding grows. The new tokens start at the mean of the others");
    stored.sizes.vocab_size = sizes.vocab_size;
  }
  if (start.kind == Kind::kHuggingFace && sizes.tie_embeddings != stored.sizes.tie_embeddings) {
    log.warn("the model differs from ", stored.origin, ": model.tie_embeddings is ",
             sizes.tie_embeddings ? "true here and false there" : "false here and true there");
    stored.sizes.tie_embeddings = sizes.tie_embeddings;
  }
  check_fits(model, stored, log);
  if (!start.restores_state()) warn_of_overruled_flavor(model, stored, log);
}

/// Resolves the model, and holds it to the weights that the run starts from.
models::ModelSpec resolve_model(const Config& config, const StartingPoint& start,
                                const data::Tokenizer* tokenizer, const Log& log) {
  models::ModelSpec model = models::resolve_model(
      config.model, config.registry.families, start.model,
      tokenizer != nullptr ? std::optional(tokenizer->vocab_size()) : std::nullopt);
  models::ModelKeys& keys = model.keys;
  if (keys.document_mask && !keys.eos_id)
    throw InputError("model.document_mask needs model.eos_id, the token that ends a document");
  if (start.model) {
    check_fits_start(model, start, *start.model, log);
    if (!keys.context_length && start.model->context_length > config.data.seq_len)
      keys.context_length = start.model->context_length;
    if (config.model.name_is_given && lowercase(config.model.name) != lowercase(keys.name)) {
      log.warn("model.name is \"", config.model.name, "\", but ", start.model->origin, " holds a ",
               keys.name, ", which is taken");
    }
  }
  if (start.kind == Kind::kHuggingFace) checkpoint::check_import(start.paths.front(), model, log);
  if (start.opened && start.model)
    checkpoint::check_tensors(*start.opened, *model.build(), start.model->sizes.vocab_size);
  return model;
}

void warn_of_expert_keys(const Config& config, const Log& log) {
  const auto warn_unless = [&](auto neutral, const char* key, auto value) {
    if (value != neutral)
      log.warn(key, " is ", value, ", but the model has no experts, so it is ignored");
  };
  warn_unless(1, "parallelism.expert_parallel_degree", config.mesh.expert_parallel_degree);
  warn_unless(1, "parallelism.expert_tensor_parallel_degree",
              config.mesh.expert_tensor_parallel_degree);
  warn_unless(0, "moe.balance_loss", config.loss.balance_loss.value_or(0));
  warn_unless(0, "moe.bias_update_rate", config.loss.bias_update_rate.value_or(0));
}

/// CUDA loads a kernel at its first launch, and waits there for the transfers in flight, on which a
/// pipeline can deadlock. The pipeline's warm-up cannot launch all kernels of experts, whose shapes
/// follow the data. CUDA reads the variable when the GPUs are first counted.
void load_gpu_kernels_at_start_if_needed(const StepSpec& step, const MeshKeys& mesh) {
  if (device::built_with_cuda() && mesh.pipeline_parallel_degree > 1 && step.model.has_experts) {
    ::setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
  }
}

/// Resolves the step for the weights that the run starts from, and for this machine's device.
StepSpec resolve_step_from(const StartingPoint& start, const Config& config,
                           const data::Tokenizer* tokenizer, const Log& log) {
  StepSpec step = resolve_step(config, resolve_model(config, start, tokenizer, log), log);
  if (config.checkpoint.enable && config.checkpoint.last_save_in_hf)
    checkpoint::check_export(step.model, step.balancing, start.opened.get());
  load_gpu_kernels_at_start_if_needed(step, config.mesh);
  step.compute.device = resolve_device(step.compute.device);
  check_same_optimizer(config, start);
  const bool has_same_groups =
      start.saved_config && start.saved_config->optimizer.groups == config.optimizer.groups;
  optim::check_optimizer_fits(step.optimizer, *step.model.build(), step.model.keys.name, log,
                              has_same_groups);
  return step;
}

/// Returns the config with the values that the step has given to its keys.
Config with_keys_of(const StepSpec& step, Config config) {
  config.model = step.model.keys;
  config.optimizer = step.optimizer.keys;
  config.compute = step.compute;
  config = with_mesh(std::move(config), step.mesh);
  config.validation.seq_len = config.validation.seq_len.value_or(config.data.seq_len);
  if (step.model.has_experts) {
    config.loss.balance_loss = step.balancing.loss;
    config.loss.bias_update_rate = step.balancing.bias_rate;
  }
  return config;
}

/// A split that was written for an earlier mesh must not keep a run from going on. The checkpoint
/// cannot tell which mesh that was, since one that was saved without the split no longer has it.
void drop_outdated_split(MeshKeys& mesh, const StartingPoint& start, const models::ModelSpec& spec,
                         const Log& log) {
  if (!start.restores_state() || mesh.split == SplitKeys()) return;
  const std::unique_ptr<nn::Model> model = spec.build();
  check_modules_of_split(mesh, *model);
  const std::optional<std::string> cause = misfit_of_split(mesh, *model);
  if (!cause) return;
  log.warn(*cause, ". Meanwhile the run goes on with stages of equal FLOPs");
  mesh.split = {};
}

/// Returns the seed in place of weights that this machine does not have.
StartingPoint starting_point_at_hand(const Config& config) {
  StartingPoint start = unless_refused([&] { return find_starting_point(config, {}); });
  const auto fits_start = [&] {
    check_fits(models::resolve_model(config.model, config.registry.families, start.model),
               start.model.value(), {});
    return true;
  };
  if (!start.resumes() || unless_refused(fits_start)) return start;
  // The dump folder may hold some other model's run, above all if it is the default one.
  Config afresh = config;
  afresh.checkpoint.enable = false;
  return unless_refused([&] { return find_starting_point(afresh, {}); });
}

}  // namespace

std::string JobSpec::config_text() const { return to_toml(*resolved); }

BatchSizes batch_sizes_of(const Config& config) {
  BatchSizes sizes{.seq_len = config.data.seq_len, .global = config.data.global_batch_size};
  for (const data::Stage& stage : config.data.stages) {
    if (stage.global_batch_size) sizes.changes[stage.from_step] = *stage.global_batch_size;
  }
  if (config.validation.validates_loss())
    sizes.validation_seq_len = config.validation.seq_len.value_or(sizes.seq_len);
  return sizes;
}

BatchSizes batch_sizes_at_start(const Config& config) {
  return batch_sizes_of(with_inherited_keys(config, starting_point_at_hand(config)));
}

BatchSizes batch_sizes_at_start(const Config& config, int world_size) {
  BatchSizes sizes = batch_sizes_at_start(config);
  if (sizes.global != -1) return sizes;
  const MeshKeys& mesh = config.mesh;
  const auto layout = unless_refused([&] { return std::optional(Layout::of(mesh, world_size)); });
  sizes.global = mesh.local_batch_size *
                 (layout ? *layout : Layout::of(mesh, fewest_ranks(mesh))).data_parallel();
  return sizes;
}

MeshKeys mesh_at_start(const Config& config, const models::ModelSpec& model, const Log& log) {
  MeshKeys mesh = config.mesh;
  drop_outdated_split(mesh, starting_point_at_hand(config), model, log);
  return mesh;
}

StepSpec resolve_step(const Config& config, models::ModelSpec model, const Log& log) {
  if (!model.has_experts) warn_of_expert_keys(config, log);
  const nn::Balancing recipe = model.family->balancing;
  return {.model = std::move(model),
          .z_loss = config.loss.z_loss,
          .balancing = {.loss = config.loss.balance_loss.value_or(recipe.loss),
                        .bias_rate = config.loss.bias_update_rate.value_or(recipe.bias_rate)},
          .optimizer = optim::resolve_optimizer(config.optimizer, config.registry.optimizers),
          .compute = config.compute,
          .saves_in_background = config.checkpoint.enable &&
                                 config.checkpoint.async_mode != checkpoint::AsyncMode::kDisabled};
}

StepSpec resolve_step(const Config& config, int world_size) {
  return resolve_step(config, models::resolve_model(config.model, config.registry.families))
      .on_mesh(config.mesh, batch_sizes_of(config), world_size);
}

JobSpec resolve_job(const Config& given, int world_size, const Log& log,
                    const MemoryCheck& check_memory) {
  check_mlflow_uri(given.metrics.mlflow_uri);
  check_paths(given);
  StartingPoint start = find_starting_point(given, log);
  check_dump_folder(given, start);
  const RunState& state = start.state;
  Config config = with_inherited_keys(given, start);

  // The files decide the tokenizer, and the tokenizer the model's vocabulary.
  const data::DataFiles files = data::find_data(
      config.data, config.validation, search_options(config), state.data.order, state.step, log);
  const data::LoadedTokenizer tokenizer = choose_tokenizer(config, start, files.sources, log);
  if (!config.model.eos_id)
    config.model.eos_id = choose_eos_id(tokenizer, start, files.sources, log);
  const StepSpec whole = resolve_step_from(start, config, tokenizer.runnable.get(), log);
  drop_outdated_split(config.mesh, start, whole.model, log);
  const StepSpec step = whole.on_mesh(config.mesh, batch_sizes_of(config), world_size);
  const auto resolved = std::make_shared<const Config>(with_keys_of(step, std::move(config)));
  data::DatasetOpener opener(tokenizer, resolved->data,
                             open_options(*resolved, step.model.sizes.vocab_size), log);
  if (!resolved->model.tokenizer_path.empty()) opener.check_tokenizer_fits();

  // Every check that needs no tokens comes before tokenizing, which may take long.
  check_memory(step, 0);
  if (!files.validation.empty()) check_memory(step, 1);
  check_changes(*resolved, start, log);
  const auto divergence = divergence_in(state, step.model.sizes.vocab_size);
  if (divergence && start.kind == Kind::kResume) throw InputError(*divergence);
  if (resolved->validation.enable && !resolved->validation.tasks.empty())
    check_can_score_tasks(step);

  data::DataSpec data = data::open_data(resolved->data, resolved->validation, step.compute.seed,
                                        files, std::move(opener), log);
  checkpoint::Attachments attachments{.tokenizer = tokenizer.files,
                                      .model = model_files_for(tokenizer, start)};
  for (const data::Dataset& set : data.validation) check_memory(step, data.validated_samples(set));
  check_schedule(*resolved, start, log);
  check_same_data(*resolved, start, data);
  data::try_first_samples(data, data::resume_order(data, state.data, state.step, log),
                          state.step + 1);

  return {.step = step,
          .schedule = planned_schedule(*resolved),
          .data = std::move(data),
          .start = std::move(start),
          .attachments = std::move(attachments),
          .run = resolved->run,
          .health = resolved->health,
          .checkpoints = resolved->checkpoint,
          .metrics = resolved->metrics,
          .profiling = resolved->profiling,
          .comm = resolved->comm,
          .resolved = resolved};
}

models::ModelSpec resolve_model_without_data(const Config& config) {
  const std::vector<models::Family>& families = config.registry.families;
  const StartingPoint start = starting_point_at_hand(config);
  std::optional<int64_t> tokenizer_size;
  if (!config.model.sizes.contains("vocab_size") && config.model.flavor.empty() && !start.model) {
    std::vector<data::DatasetFiles> sources = unless_refused(
        [&] { return data::find_training_data(config.data, search_options(config)); });
    const std::string& path = config.data.dataset_path;
    if (sources.empty()) {
      sources.push_back(
          {.files = {path}, .holds_tokens = io::has_extension(path, {".bin", ".npy", ".ds"})});
    }
    if (const auto tokenizer = choose_tokenizer(config, start, sources, {}).runnable)
      tokenizer_size = tokenizer->vocab_size();
  }
  models::ModelSpec model =
      models::resolve_model(config.model, families, start.model, tokenizer_size);
  optim::check_optimizer_fits(
      optim::resolve_optimizer(config.optimizer, config.registry.optimizers), *model.build(),
      model.keys.name, {}, /*resumes=*/false);
  return model;
}

}  // namespace meshtrain::job
