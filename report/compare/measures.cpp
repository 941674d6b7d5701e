#include "report/compare/measures.h"

#include <algorithm>

#include "checkpoint/attachments.h"
#include "checkpoint/folder.h"
#include "report/compare/history.h"

namespace meshtrain::report {
namespace {

/// What a run's newest checkpoint says that it read. Unlike a path, this stays true when files are
/// moved or rewritten.
struct ReadByRun {
  data::TokenizerFiles tokenizer;
  std::string data;  ///< a fingerprint of the training tokens, or empty
};

std::optional<ReadByRun> read_by(const RunLog& log, const RunConfig& config) {
  if (!config.get<bool>("checkpoint.enable")) return std::nullopt;
  try {
    const checkpoint::CheckpointFolder folder(log.config_file.parent_path() /
                                              config.get<std::string>("checkpoint.folder"));
    const std::vector<int64_t> steps = folder.steps();
    if (steps.empty()) return std::nullopt;
    checkpoint::Reader reader(folder.path_of(steps.front()));
    return ReadByRun{.tokenizer = checkpoint::Attachments::of(reader).tokenizer,
                     .data = reader.manifest().run.data};
  } catch (const checkpoint::Damaged&) {
    return std::nullopt;  // The keys then decide, as for a run without checkpoints.
  }
}

struct MeasuredRun {
  const RunLog* log;
  const RunConfig* config;
  std::optional<ReadByRun> read;
};

int64_t validated_length(const RunConfig& config) {
  return config.validation.seq_len.value_or(config.data.seq_len);
}

/// Returns the stages without those that change only the batch size.
std::vector<data::Stage> mixtures_of(const RunConfig& config) {
  std::vector<data::Stage> stages = config.data.stages;
  std::erase_if(stages, [](const data::Stage& stage) { return stage.weights.empty(); });
  for (data::Stage& stage : stages) stage.global_batch_size.reset();
  return stages;
}

/// Whether the hashes that both runs have recorded under `name` are equal, if both have one.
std::optional<bool> have_same(const char* name, const MeasuredRun& first,
                              const MeasuredRun& other) {
  const auto ours = last_recorded(*first.log, name);
  const auto theirs = last_recorded(*other.log, name);
  return ours && theirs ? std::optional(ours == theirs) : std::nullopt;
}

std::string difference_between(const MeasuredRun& first, const MeasuredRun& other,
                               bool by_validation) {
  std::vector<std::string> keys{"model.eos_id", "training.text_field",
                                "training.parse_special_tokens"};
  const bool both_saved = first.read && other.read;
  if (both_saved && first.read->tokenizer.empty() == other.read->tokenizer.empty()) {
    if (first.read->tokenizer != other.read->tokenizer &&
        !data::same_tokenizer(first.read->tokenizer, other.read->tokenizer))
      return "their tokenizers differ";
  } else {
    keys.insert(keys.begin(), {"model.tokenizer_path", "model.hf_assets_path", "model.vocab_size",
                               "checkpoint.initial_load_path"});
  }
  const auto same_data = have_same(by_validation ? kValidationData : kTrainingData, first, other);
  if (by_validation) {
    if (!same_data) keys.insert(keys.end(), {"validation.dataset_path", "validation.sets"});
    keys.emplace_back("validation.steps");
    if (validated_length(*first.config) != validated_length(*other.config))
      return "validation.seq_len differs";
    if (first.config->validation.steps != -1 &&
        first.config->data.global_batch_size != other.config->data.global_batch_size)
      return "validation.steps counts batches, whose size differs";
  } else if (first.config->data.seq_len != other.config->data.seq_len) {
    return "training.seq_len differs";
  } else if (mixtures_of(*first.config) != mixtures_of(*other.config)) {
    return "the weights in training.stages differ";
  } else if (both_saved && !first.read->data.empty() && !other.read->data.empty()) {
    return first.read->data == other.read->data ? "" : "their training data differ";
  } else if (!same_data) {
    keys.insert(keys.end(), {"training.dataset_path", "training.sources"});
  }
  const auto differences = io::differences(first.config->keys, other.config->keys);
  const auto found = std::ranges::find_first_of(keys, differences, {}, {}, &io::KeyDifference::key);
  if (found != keys.end()) return *found + " differs";
  if (same_data.value_or(true)) return "";
  return concat("their ", by_validation ? kValidationData : kTrainingData, " differ");
}

}  // namespace

std::string why_losses_are_unlike(const std::vector<const RunLog*>& logs, bool by_validation) {
  std::optional<MeasuredRun> first;
  for (const RunLog* log : logs) {
    const std::optional<RunConfig>& config = log->config;
    if (io::Path(log->name).filename().string().starts_with("metrics.earlier-"))
      return log->name + " is the log of an earlier run, whose data may have been other";
    if (!config) continue;
    MeasuredRun measured{.log = log, .config = &*config, .read = read_by(*log, *config)};
    if (!first) {
      first = std::move(measured);
      continue;
    }
    std::string difference = difference_between(*first, measured, by_validation);
    if (!difference.empty()) return difference;
  }
  return "";
}

}  // namespace meshtrain::report
