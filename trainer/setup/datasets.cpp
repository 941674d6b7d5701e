#include "trainer/setup/datasets.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "data/token_cache.h"
#include "device/cpu.h"
#include "io/hash.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/setup/resolve_layout.h"
#include "trainer/setup/stages.h"

namespace meshtrain::trainer {
namespace {

namespace fs = std::filesystem;

std::vector<DatasetFiles> find_all(const Config& config, const std::string& path,
                                   const std::string& path_key, const Config::Sources& list,
                                   const std::string& list_key, data::Purpose purpose) {
  if (path.empty() && list.empty()) {
    throw InputError(path_key, " is not set. Give it a file, a folder or a glob of documents or ",
                     "of token ids, or list several in ", list_key);
  }
  if (!path.empty() && !list.empty()) {
    throw InputError("both ", path_key, " and ", list_key, " are set. Unset one, as with --",
                     path_key, "=None or --", list_key, "=None");
  }
  if (list.empty()) return {find_dataset({.path = path}, path_key, config, purpose)};
  std::vector<DatasetFiles> found;
  std::set<std::string> names;
  for (const Config::Source& source : list) {
    if (!is_ever_drawn(config.training, source)) continue;
    const std::string& name =
        found.emplace_back(find_dataset(source, "a path in " + list_key, config, purpose))
            .source.name;
    if (!names.insert(name).second) {
      throw InputError(list_key, " has \"", name, "\" twice. Give each a name of its own");
    }
  }
  return found;
}

using FileId = std::pair<dev_t, ino_t>;

/// The same for each path and link that leads to a file.
FileId id_of(const io::Path& file) {
  struct stat status{};
  if (::stat(data::file_with_ids(file).c_str(), &status) != 0)
    throw InputError("cannot read ", data::file_with_ids(file).string());
  return {status.st_dev, status.st_ino};
}

std::set<FileId> ids_of(const std::vector<io::Path>& files) {
  std::set<FileId> ids;
  for (const io::Path& file : files) ids.insert(id_of(file));
  return ids;
}

void warn_of_idle_mask(const DatasetFiles& found, const data::Corpus& corpus, const Config& config,
                       const Log& log) {
  constexpr int64_t kMostSearched = int64_t{1} << 22;
  const std::optional<int64_t> eos_id = config.model.eos_id;
  if (!config.model.document_mask || !eos_id || found.holds_text() ||
      corpus.has_id(*eos_id, kMostSearched))
    return;
  log.warn("model.document_mask finds no model.eos_id = ", *eos_id, " in ",
           corpus.tokens() > kMostSearched ? "the start of " : "", found.source.path,
           ", and so masks nothing. Set that key to the id that ends its documents");
}

io::Path cache_folder(const Config& config) {
  if (!config.training.token_cache.empty()) return config.training.token_cache;
  return data::usual_token_cache().value_or(io::Path(config.job.dump_folder) / "tokens");
}

/// Returns the bare sentencepiece model, if that fits the model and the added tokens do not. A
/// release ignored those, and so made such checkpoints.
std::optional<ChosenTokenizer> without_added_tokens(const ChosenTokenizer& chosen,
                                                    const data::Tokenizer* tokenizer,
                                                    const Config& config) {
  const int64_t vocab_size = sizes_of(config.model).vocab_size;
  const auto model = chosen.files.find(data::kSentencePieceModel);
  if (tokenizer == nullptr || tokenizer->vocab_size() <= vocab_size || model == chosen.files.end())
    return std::nullopt;
  ChosenTokenizer bare{.files = {*model}, .origin = chosen.origin};
  try {
    if (data::Tokenizer::load(bare.files, bare.origin)->vocab_size() <= vocab_size) return bare;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): Llama 3's has another format
  }
  return std::nullopt;
}

void check_fits_model(const data::Tokenizer& tokenizer, const std::string& origin,
                      const Config& config) {
  const int64_t vocab_size = sizes_of(config.model).vocab_size;
  if (tokenizer.vocab_size() <= vocab_size) return;
  throw InputError("model.vocab_size is ", vocab_size, ", but ", origin, " has ",
                   tokenizer.vocab_size(), " tokens. It must be at least that");
}

}  // namespace

DatasetFiles find_dataset(Config::Source source, const std::string& key, const Config& config,
                          data::Purpose purpose) {
  if (source.name.empty()) source.name = source.path;
  if (source.text_field.empty()) source.text_field = config.training.text_field;
  const auto [files, left] = data::select_inputs(
      source.path, purpose, source.text_field,
      {config.job.dump_folder, io::Path(config.job.dump_folder) / config.checkpoint.folder,
       config.training.token_cache});
  const std::string named = concat(key, " is \"", source.path, "\", which ");
  if (files.empty()) {
    throw InputError(named, fs::exists(source.path) ? "holds no data files"
                                                    : "does not exist, and matches no file");
  }
  const bool holds_tokens = data::is_token_file(files.front());
  for (const io::Path& file : files) {
    if (data::is_token_file(file) == holds_tokens) continue;
    throw InputError(named, "has both token files and documents, such as ", files.front().string(),
                     " and ", file.string(), ". Choose one kind with a glob");
  }
  const auto id_field =
      holds_tokens ? std::nullopt : data::field_with_ids(files.front(), source.text_field);
  source.text_field = id_field.value_or(source.text_field);
  return {.source = source,
          .key = key,
          .files = files,
          .holds_tokens = holds_tokens,
          .holds_id_lists = id_field.has_value(),
          .left = left};
}

std::vector<DatasetFiles> find_training_data(const Config& config) {
  const Config::Sources& sources = config.training.sources;
  const auto weighted = std::ranges::count_if(
      sources, [](const Config::Source& source) { return source.weight.has_value(); });
  if (weighted != 0 && weighted != std::ssize(sources)) {
    throw InputError("training.sources gives some sources a weight. Give one to all, or to none");
  }
  check_stages(config.training);
  return find_all(config, config.training.dataset_path, "training.dataset_path", sources,
                  "training.sources", data::Purpose::kTraining);
}

std::vector<DatasetFiles> find_validation_data(const Config& config) {
  const Config::Validation& validation = config.validation;
  if (!validates_loss(config)) return {};
  for (const Config::Source& set : validation.sets) {
    if (set.weight) throw InputError("validation.sets gives a weight, which only sources take");
  }
  return find_all(config, validation.dataset_path, "validation.dataset_path", validation.sets,
                  "validation.sets", data::Purpose::kValidation);
}

void hold_out(const std::vector<DatasetFiles>& validation, std::vector<DatasetFiles>& sources,
              const Log& log) {
  if (validation.empty()) return;
  std::vector<std::set<FileId>> sets;
  std::set<FileId> held_out;
  for (const DatasetFiles& set : validation) {
    sets.push_back(ids_of(set.files));
    held_out.insert(sets.back().begin(), sets.back().end());
  }
  for (DatasetFiles& source : sources) {
    if (std::ranges::count(sets, ids_of(source.files)) > 0) {
      log.warn(source.source.path, " is named both for training and for validation, so its ",
               "validation loss is not that of held-out data");
      continue;
    }
    std::erase_if(source.files, [&](const io::Path& file) {
      if (!held_out.contains(id_of(file))) return false;
      source.left.push_back({.file = file, .reason = "named for validation"});
      return true;
    });
    if (!source.files.empty()) continue;
    throw InputError(source.key, " is \"", source.source.path,
                     "\", all of which is among the files for validation. ",
                     "Validate on other files");
  }
}

DatasetOpener::DatasetOpener(ChosenTokenizer chosen, Log log)
    : chosen_(std::move(chosen)),
      log_(std::move(log)),
      tokenizer_(data::Tokenizer::load_if_supported(chosen_.files, chosen_.origin)) {
  if (!tokenizer_) return;
  for (const std::string& note : tokenizer_->disagreements) log_.warn(chosen_.origin, ": ", note);
}

void DatasetOpener::check_tokenizer_fits(const Config& config) const {
  if (!tokenizer_ || without_added_tokens(chosen_, tokenizer_.get(), config)) return;
  check_fits_model(*tokenizer_, chosen_.origin, config);
}

DatasetOpener::Opened DatasetOpener::open_tokens(const DatasetFiles& found,
                                                 const Config& config) const {
  std::optional<data::IdType> raw_type;
  for (const data::IdType type : {data::kUint16, data::kUint32}) {
    if (config.training.token_dtype == type.name()) raw_type = type;
  }
  Opened opened;
  std::set<std::string> formats;
  for (const io::Path& path : found.files) {
    formats.insert(
        opened.files.emplace_back(path, raw_type, sizes_of(config.model).vocab_size).format());
  }
  opened.format = join(formats, " and ");
  const io::Path maker = data::tokenizer_folder_for(found.files.front());
  if (!chosen_.files.empty() && fs::is_directory(maker) &&
      !data::same_tokenizer(data::read_tokenizer_files(maker), chosen_.files)) {
    log_.warn(found.files.front().string(), " was made with the tokenizer in ", maker.string(),
              ", which differs from ", chosen_.origin);
  }
  return opened;
}

DatasetOpener::Opened DatasetOpener::open_id_lists(const DatasetFiles& found,
                                                   const Config& config) const {
  const int64_t vocab_size = sizes_of(config.model).vocab_size;
  const auto [path, description] =
      data::gather_ids_once(found.files,
                            {.text_field = found.source.text_field,
                             .skip_bad = config.training.skip_bad_documents,
                             .ids_below = vocab_size},
                            cache_folder(config));
  if (description.counts.skipped > 0) log_.warn(description.skipped_note());
  return {.files = {data::TokenFile(path, description.type, vocab_size)},
          .format = concat(counted(description.counts.documents, "list"), " of ",
                           found.source.text_field)};
}

DatasetOpener::Opened DatasetOpener::open_documents(const DatasetFiles& found,
                                                    const Config& config) const {
  const ChosenTokenizer bytes{.files = data::byte_tokenizer_files(),
                              .origin = "the byte tokenizer"};
  const bool is_unknown = chosen_.files.empty() && chosen_.origin.empty();
  if (is_unknown) {
    log_.warn(found.source.path, " is read as bytes, since the tokenizer of the training data is ",
              "not known. If that is wrong, name the tokenizer");
  }
  const auto bare = without_added_tokens(chosen_, tokenizer_.get(), config);
  if (bare) {
    log_.warn(chosen_.origin,
              " adds tokens beyond model.vocab_size = ", config.model.vocab_size.value_or(0),
              ", so its tokenizer.model is taken alone. To use them, set that key to ",
              tokenizer_->vocab_size());
  }
  const ChosenTokenizer& chosen = is_unknown ? bytes : (bare ? *bare : chosen_);
  // For one that cannot be run, loading it again brings out the reason.
  const auto loaded =
      tokenizer_ && !bare ? nullptr : data::Tokenizer::load(chosen.files, chosen.origin);
  const data::Tokenizer& tokenizer = loaded ? *loaded : *tokenizer_;
  check_fits_model(tokenizer, chosen.origin, config);
  if (config.model.eos_id >= config.model.vocab_size) {
    throw InputError("model.eos_id is ", config.model.eos_id.value_or(0),
                     "; it must be below model.vocab_size = ", config.model.vocab_size.value_or(0));
  }

  const auto [path, description] = data::tokenize_once(
      found.files,
      {.text_field = found.source.text_field,
       .skip_bad = config.training.skip_bad_documents,
       .special_tokens = config.training.parse_special_tokens ? data::SpecialTokens::kParse
                                                              : data::SpecialTokens::kStayText,
       .eos_id = config.model.eos_id},
      chosen.files, tokenizer, device::usable_cores(), cache_folder(config));
  const data::DocumentCounts& counts = description.counts;
  if (counts.skipped > 0) log_.warn(description.skipped_note());
  if (counts.with_special_tokens > 0) {
    log_.warn(found.source.path, ": ",
              description.special_tokens_note(found.key.starts_with("--")
                                                  ? "--parse-special-tokens"
                                                  : "training.parse_special_tokens = true"));
  }
  if (!description.eos_id && !description.bos_id && counts.documents > 1) {
    log_.warn(chosen.origin, " names no end token, so nothing parts the documents");
  }
  return {.files = {data::TokenFile(path, description.type, sizes_of(config.model).vocab_size)},
          .format = concat(counted(counts.documents, "document"), " as ", tokenizer.kind())};
}

Dataset DatasetOpener::open(const DatasetFiles& found, const Config& config, int64_t seq_len,
                            const std::string& seq_len_key) const {
  if (!found.left.empty()) {
    log_.warn("of ", found.source.path, ", the run ",
              data::Selection{found.files, found.left}.summary());
  }
  const auto open_ids =
      found.holds_tokens ? &DatasetOpener::open_tokens : &DatasetOpener::open_id_lists;
  Opened opened =
      found.holds_text() ? open_documents(found, config) : (this->*open_ids)(found, config);
  data::Corpus corpus(std::move(opened.files), seq_len);
  if (corpus.samples() < 1) {
    throw InputError(found.source.path, " has ", corpus.tokens(), " tokens, and one sample needs ",
                     seq_len + 1, ". Use more data, or lower ", seq_len_key);
  }
  warn_of_idle_mask(found, corpus, config, log_);
  const Config::Source& source = found.source;
  const std::string summary =
      concat(source.name, source.name == source.path ? "" : " (" + source.path + ")", ", ",
             found.files.size() > 1 ? concat(found.files.size(), " files, ") : "", opened.format,
             ", ", with_commas(corpus.tokens()), " tokens");
  return {.name = source.name,
          .summary = summary,
          .weight = source.weight,
          .corpus = std::move(corpus),
          .absolute_path = fs::absolute(source.path),
          .text_field = source.text_field};
}

int64_t validated_samples(const Config& config, const data::Corpus& set) {
  if (config.validation.steps == -1) return set.samples();
  return std::min(set.samples(), config.validation.steps * config.training.global_batch_size);
}

data::Mixture mix(const std::vector<Dataset>& sources, const Config& config) {
  std::vector<data::Corpus> corpora;
  std::vector<double> weights;
  for (const Dataset& source : sources) {
    if (source.weight == 0) continue;
    corpora.push_back(source.corpus);
    weights.push_back(source.weight.value_or(static_cast<double>(source.corpus.samples())));
  }
  std::optional<uint64_t> seed;
  if (config.training.shuffle) seed = config.debug.seed;
  return {std::move(corpora), weights, seed};
}

std::string fingerprint_of(const std::vector<Dataset>& sources) {
  std::vector<std::string> parts;
  parts.reserve(sources.size());
  for (const Dataset& source : sources) {
    parts.push_back(concat(with_commas(source.corpus.tokens()), " tokens with the hash ",
                           io::to_hex(source.corpus.fingerprint()),
                           source.weight ? " at weight " + exact(*source.weight) : ""));
  }
  return join(parts, " + ");
}

}  // namespace meshtrain::trainer
