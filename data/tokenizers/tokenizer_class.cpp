// AutoTokenizer does not simply run a tokenizer.json. A class such as LlamaTokenizer takes only the
// vocabulary from it, and builds the other steps as its own family has them.

#include <algorithm>

#include "data/tokenizers/detail/sentencepiece_model.h"
#include "data/tokenizers/detail/vocab_and_merges.h"
#include "io/json.h"

namespace meshtrain::data {
namespace {

using io::Json;

/// The key of tokenizer_config.json for the id that a run put after its documents. Readers of an
/// export need it, since `eos_token_id` may list several and `eos_token` may name a turn's end.
constexpr const char* kRecordedEosId = "meshtrain_eos_id";

/// Whether `actual` has all that `pattern` has. A null stands for something absent too.
bool matches(const Json& actual, const Json& pattern) {
  if (pattern.is_array()) return actual.is_array() && std::ranges::equal(actual, pattern, matches);
  if (!pattern.is_object()) return actual == pattern;
  if (!actual.is_object()) return false;
  for (const auto& [key, wanted] : pattern.items()) {
    if (!(actual.contains(key) ? matches(actual[key], wanted) : wanted.is_null())) return false;
  }
  return true;
}

bool class_builds_the_same(const std::string& name, const FolderSettings& settings,
                           const Json& file) {
  if (name == "PreTrainedTokenizer" || name == "TokenizersBackend") return true;
  if (file.contains("model") && file["model"].value("ignore_merges", Json()) == true) return false;
  const Json in_bytes{{"type", "ByteLevel"},
                      {"add_prefix_space", settings.add_prefix_space.value_or(false)}};
  if (name == "GPT2Tokenizer") {
    return matches(file, {{"normalizer", nullptr}, {"pre_tokenizer", in_bytes}}) &&
           file["pre_tokenizer"].value("use_regex", true);
  }
  if (name == "Qwen2Tokenizer" || name == "Qwen3_5Tokenizer") {
    const char* regex = name == "Qwen2Tokenizer" ? kQwenWords : kQwen35Words;
    const Json words{{"pattern", {{"Regex", regex}}}, {"behavior", "Isolated"}};
    return matches(file, {{"normalizer", {{"type", "NFC"}}},
                          {"pre_tokenizer", {{"pretokenizers", {words, in_bytes}}}}});
  }
  const char* scheme = settings.legacy ? "always" : "first";
  const Json metaspace{
      {"type", "Metaspace"},
      {"split", false},
      {"prepend_scheme", settings.add_prefix_space.value_or(true) ? scheme : "never"}};
  return name == "LlamaTokenizer" &&
         matches(file, {{"normalizer", nullptr}, {"pre_tokenizer", metaspace}});
}

/// Returns the class that AutoTokenizer takes beside such a model, whatever the config says.
std::optional<std::string> class_forced_by(const std::string& model_type) {
  if (model_type == "qwen2") return "Qwen2Tokenizer";
  if (model_type == "qwen3_5" || model_type.starts_with("qwen3_5_moe")) return "Qwen3_5Tokenizer";
  return std::nullopt;
}

/// Names the class that runs tokenizer.json as it is, and the tokens that another would imply.
void name_plain_class(Json& config, const Tokenizer& tokenizer, const FolderSettings& settings,
                      std::optional<int64_t> eos_id) {
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config.erase("auto_map");
  config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  for (const AddedToken& token : tokenizer.added_tokens()) {
    for (const auto& [role, id] :
         {std::pair{"bos_token", tokenizer.bos_id()}, {"eos_token", eos_id}}) {
      if (token.id == id && settings.token_for(role).empty()) config[role] = token.content;
    }
  }
}

/// The flags of added tokens in the config override those of tokenizer.json.
void match_added_tokens_in_raw_text(Json& config) {
  if (!config.contains("added_tokens_decoder")) return;
  for (Json& token : config["added_tokens_decoder"]) token["normalized"] = false;
}

void record_eos_id(std::optional<int64_t> id, TokenizerFiles& files) {
  if (id == recorded_eos_id(files)) return;
  Json config = settings_in(files, kTokenizerConfig);
  config.erase(kRecordedEosId);
  if (id) config[kRecordedEosId] = *id;
  files[kTokenizerConfig] = config.dump(2);
}

}  // namespace

std::optional<int64_t> recorded_eos_id(const TokenizerFiles& files) {
  const Json id = settings_in(files, kTokenizerConfig).value(kRecordedEosId, Json());
  return id.is_number_unsigned() && id <= kLargestId ? std::optional<int64_t>(id) : std::nullopt;
}

TokenizerFiles with_tokenizer_class(TokenizerFiles files, std::optional<int64_t> eos_id,
                                    const std::string& model_type) {
  const auto tokenizer = Tokenizer::load_if_supported(files, "the tokenizer");
  if (!tokenizer) return files;
  const FolderSettings settings = FolderSettings::read(files);
  record_eos_id(eos_id == tokenizer->eos_id() ? std::nullopt : eos_id, files);
  Json config = settings_in(files, kTokenizerConfig);
  // Beside some models AutoTokenizer ignores the class, and with it the tokens that it implies.
  const bool implies_eos = is_vocab_and_merges(files) && settings.token_for("eos_token").empty();
  if (is_vocab_and_merges(files)) {
    std::vector<std::string> noted_at_load;
    files[kTokenizerJson] = vocab_and_merges_as_json(files, "the tokenizer", noted_at_load);
  }
  const bool converts = !files.contains(kTokenizerJson);
  if (converts) {
    const auto model = SentencePieceModel::parse(files.at(kSentencePieceModel));
    const auto json = model
                          ? model->as_json(settings, tokenizer->added_tokens(), tokenizer->bos_id())
                          : std::nullopt;
    if (!json) return files;
    files[kTokenizerJson] = *json;
    match_added_tokens_in_raw_text(config);
  }
  const Json file = io::parse_json_or_null(files.at(kTokenizerJson));
  // AutoTokenizer forces no class on a config that also names code of its own. It then takes the
  // config's class, and never runs that code unless it is told to trust it.
  const std::optional<std::string> forced = class_forced_by(model_type);
  const bool needs_code = forced && !class_builds_the_same(*forced, settings, file);
  const bool adds_other_bos = settings.add_bos_token.value_or(tokenizer->bos_id().has_value()) !=
                              tokenizer->bos_id().has_value();
  if (!converts && !needs_code && !adds_other_bos && !implies_eos &&
      class_builds_the_same(settings.tokenizer_class, settings, file)) {
    return files;
  }
  name_plain_class(config, *tokenizer, settings, eos_id);
  if (needs_code) {
    config["auto_map"]["AutoTokenizer"] =
        Json::array({nullptr, "tokenization_plain.PlainTokenizer"});
    files[kPlainTokenizerCode] =
        "from transformers import PreTrainedTokenizerFast\n\n\n"
        "class PlainTokenizer(PreTrainedTokenizerFast):\n"
        "    \"\"\"Runs tokenizer.json as it is.\"\"\"\n";
  }
  files[kTokenizerConfig] = config.dump(2);
  return files;
}

}  // namespace meshtrain::data
