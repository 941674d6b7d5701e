#include "trainer/job.h"

#include <unistd.h>

#include "device/memory.h"
#include "trainer/config/format.h"
#include "trainer/hugging_face.h"
#include "trainer/layout.h"

namespace meshtrain::trainer {
namespace {

namespace fs = std::filesystem;
using Kind = StartingPoint::Kind;

struct ChosenTokenizer {
  data::TokenizerFiles files;
  std::string origin;
};

ChosenTokenizer choose_tokenizer(const Config& config, const StartingPoint& start, const Log& log) {
  const bool needed = !data::is_token_file(config.training.dataset_path);
  const bool by_file = !config.model.tokenizer_path.empty();
  const std::string path = by_file ? config.model.tokenizer_path : config.model.hf_assets_path;
  if (!path.empty()) {
    const std::string origin =
        concat(by_file ? "model.tokenizer_path" : "model.hf_assets_path", " = \"", path, "\"");
    if (fs::exists(path)) {
      data::TokenizerFiles files = data::read_tokenizer_files(path);
      if (!files.empty() || start.tokenizer.empty())
        return {.files = std::move(files), .origin = origin};
    } else if (start.tokenizer.empty() && (needed || by_file)) {
      throw InputError(origin, " does not exist");
    } else {
      log.warn(origin, " does not exist, and the run does without it");
    }
  }
  if (!start.tokenizer.empty()) {
    return {.files = start.tokenizer, .origin = "the tokenizer of " + start.paths.front().string()};
  }
  if (!needed) return {};
  return {.files = data::byte_tokenizer_files(), .origin = "the byte tokenizer"};
}

void check_paths(const Config& config) {
  const std::string& dataset = config.training.dataset_path;
  if (dataset.empty()) {
    throw InputError(
        "training.dataset_path is not set. Give it a UTF-8 text file, or a .bin of token ids");
  }
  if (!fs::exists(dataset)) {
    throw InputError("training.dataset_path is \"", dataset, "\", which does not exist");
  }
  io::Path existing = fs::absolute(config.job.dump_folder);
  while (!fs::exists(existing)) existing = existing.parent_path();
  if (!fs::is_directory(existing) || ::access(existing.c_str(), W_OK) != 0) {
    throw InputError("job.dump_folder is \"", config.job.dump_folder, "\", but ", existing.string(),
                     " is not a folder that can be written to");
  }
}

void resolve_model(Config& config, const StartingPoint& start, const ChosenTokenizer& chosen,
                   const Log& log) {
  const auto tokenizer = data::Tokenizer::load(chosen.files, chosen.origin);
  resolve_sizes(config.model, start.model,
                tokenizer ? std::optional(tokenizer->vocab_size()) : std::nullopt);
  if (tokenizer && !config.model.eos_id) config.model.eos_id = tokenizer->eos_id();
  if (!config.model.eos_id) config.model.eos_id = start.eos_id;
  if (config.model.document_mask && !config.model.eos_id) {
    throw InputError("model.document_mask needs model.eos_id, the token that ends a document");
  }
  if (start.model) {
    StoredModel stored = *start.model;
    // An import can tie or untie the head.
    if (start.kind == Kind::kHuggingFace)
      stored.sizes.tie_embeddings = sizes_of(config.model).tie_embeddings;
    check_fits(config.model, stored, log);
  }
  if (start.kind == Kind::kHuggingFace) check_import(start.paths.front(), config.model, log);
}

/// Only what is certain: each weight has a gradient and two moments beside it.
void check_memory(const Config& config, RankCount ranks) {
  const Layout layout = Layout::of(config);
  const double bytes = 16.0 * static_cast<double>(build_model(config.model)->parameter_count()) *
                       layout.ddp * ranks.on_this_machine / ranks.total;
  const auto available = static_cast<double>(device::total_memory_bytes());
  if (bytes <= available) return;
  throw InputError("the weights, gradients and optimizer state alone need ",
                   fixed(bytes / 0x1p30, 1), " GiB on this machine, which has ",
                   fixed(available / 0x1p30, 1),
                   " GiB. Choose a smaller model, or shard it over more machines");
}

data::Corpus open_corpus(const Config& config, const ChosenTokenizer& tokenizer) {
  const Config::Training& training = config.training;
  data::CorpusSettings settings{.path = training.dataset_path,
                                .vocab_size = sizes_of(config.model).vocab_size,
                                .seq_len = training.seq_len,
                                .tokenizer = tokenizer.files,
                                .tokenizer_origin = tokenizer.origin,
                                .cache_folder = io::Path(config.job.dump_folder) / "tokens"};
  if (training.token_dtype == "uint16") settings.width = data::TokenWidth::kUint16;
  if (training.token_dtype == "uint32") settings.width = data::TokenWidth::kUint32;
  if (training.shuffle) settings.shuffle_seed = config.debug.seed;
  return data::Corpus(settings);
}

/// A vocabulary that is too small nearly always shows in the first samples.
void try_first_samples(const Job& job) {
  constexpr int64_t kMostSamples = 64;
  std::vector<int64_t> sample(job.config.training.seq_len + 1);
  const int64_t first = next_sample(job.config, job.start.tokens_seen);
  for (int64_t i = 0; i < std::min(kMostSamples, job.config.training.global_batch_size); ++i) {
    job.corpus.read(first + i, sample);
  }
}

void list_changes(const Config& saved, const Config& config, const Log& log) {
  for (const auto& [key, before, now] : differences(saved, config)) {
    log.info("changed since the checkpoint: ", key, " was ", before, ", is ", now);
  }
}

}  // namespace

Job prepare_job(Config config, RankCount ranks, const Log& log) {
  if (config.job.device == "cuda") {
    throw InputError(R"(job.device is "cuda", but this build has no CUDA. Use "cpu" or "auto")");
  }
  config.job.device = "cpu";
  check_paths(config);
  StartingPoint start = find_starting_point(config, log);
  const ChosenTokenizer tokenizer = choose_tokenizer(config, start, log);
  resolve_model(config, start, tokenizer, log);
  if (start.saved_config && config.training.global_batch_size == -1) {
    config.training.global_batch_size = start.saved_config->training.global_batch_size;
  }
  resolve_layout(config, ranks.total);
  check_memory(config, ranks);
  if (start.saved_config) list_changes(*start.saved_config, config, log);
  Job job{.config = config,
          .start = std::move(start),
          .tokenizer = tokenizer.files,
          .corpus = open_corpus(config, tokenizer)};
  try_first_samples(job);
  return job;
}

int64_t next_sample(const Config& config, int64_t tokens_seen) {
  return (tokens_seen + config.training.seq_len - 1) / config.training.seq_len;
}

}  // namespace meshtrain::trainer
