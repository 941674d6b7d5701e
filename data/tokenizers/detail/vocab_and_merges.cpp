#include "data/tokenizers/detail/vocab_and_merges.h"

#include <algorithm>

#include "data/tokenizers/detail/folder_settings.h"
#include "data/tokenizers/detail/json_writing.h"
#include "data/tokenizers/pre_tokenizer.h"

namespace meshtrain::data {
namespace {

using io::Json;

/// How a class of `transformers` differs from GPT2Tokenizer.
struct PairClass {
  std::string name;
  std::vector<std::string> model_types;  ///< those for which AutoTokenizer takes it
  std::map<std::string, std::string> default_tokens;
  bool composes = false;  ///< it normalizes to NFC
  const char* words = nullptr;
  bool frames_text = false;  ///< it puts cls_token before a text and sep_token after it
};

std::vector<PairClass> pair_classes() {
  const std::string end = "<|endoftext|>";
  const std::map<std::string, std::string> gpt2{
      {"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  const std::map<std::string, std::string> roberta{{"bos_token", "<s>"},    {"cls_token", "<s>"},
                                                   {"eos_token", "</s>"},   {"sep_token", "</s>"},
                                                   {"unk_token", "<unk>"},  {"pad_token", "<pad>"},
                                                   {"mask_token", "<mask>"}};
  return {{.name = "GPT2Tokenizer", .model_types = {"gpt2"}, .default_tokens = gpt2},
          {.name = "Qwen2Tokenizer",
           .model_types = {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"},
           .default_tokens = {{"eos_token", end}, {"unk_token", end}},
           .composes = true,
           .words = kQwenWords},
          {.name = "Qwen3_5Tokenizer",
           .model_types = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"},
           .default_tokens = {{"eos_token", end}, {"unk_token", end}},
           .composes = true,
           .words = kQwen35Words},
          {.name = "GPTNeoXTokenizer",
           .model_types = {"gpt_neox"},
           .default_tokens = gpt2,
           .composes = true},
          {.name = "RobertaTokenizer",
           .model_types = {"roberta"},
           .default_tokens = roberta,
           .frames_text = true},
          {.name = "BartTokenizer",
           .model_types = {"bart"},
           .default_tokens = roberta,
           .frames_text = true}};
}

/// Without a class the pair is GPT-2's, if its vocabulary shows that.
PairClass class_of_pair(const FolderSettings& settings, const Json& vocabulary) {
  const std::vector<PairClass> classes = pair_classes();
  const bool is_named = !settings.tokenizer_class.empty();
  const auto found = is_named
                         ? std::ranges::find(classes, settings.tokenizer_class, &PairClass::name)
                         : classes.begin();
  if (found == classes.end())
    throw UnsupportedTokenizer("the tokenizer_class ", settings.tokenizer_class);
  bool has_word_ends = false;
  for (const auto& entry : vocabulary.items())
    has_word_ends = has_word_ends || entry.key().ends_with("</w>");
  if (!vocabulary.contains(byte_alphabet().at(' ')) || (has_word_ends && !is_named))
    throw UnsupportedTokenizer("a vocabulary that is not in GPT-2's alphabet");
  return *found;
}

Json merges_in(std::string_view text, const Json& vocabulary) {
  Json merges = Json::array();
  text = io::without_byte_order_mark(text);
  for (int64_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty() || line.starts_with("#version")) continue;
    if (std::ranges::count(line, ' ') != 1)
      throw InputError(kMergesText, ":", number, " is not two tokens with a space between them");
    const std::string left(line.substr(0, line.find(' ')));
    const std::string right(line.substr(left.size() + 1));
    for (const std::string& token : {left, right, left + right}) {
      if (vocabulary.contains(token)) continue;
      throw InputError(kMergesText, ":", number, " needs the token \"", printable(token),
                       "\", which ", kVocabJson, " lacks");
    }
    merges.push_back(Json::array({left, right}));
  }
  return merges;
}

Json vocabulary_in(std::string_view text) {
  Json vocabulary = io::parse_json_or_null(io::without_byte_order_mark(text));
  const auto is_id = [](const Json& id) { return id.is_number_unsigned() && id <= kLargestId; };
  if (vocabulary.is_object() && std::ranges::all_of(vocabulary, is_id)) return vocabulary;
  throw InputError(kVocabJson, " is not a JSON object that gives each token an id");
}

void add_default_tokens(const PairClass& kind, const Json& vocabulary, FolderSettings& settings) {
  for (const auto& [role, token] : kind.default_tokens) {
    if (settings.tokenizer_class.empty() && !vocabulary.contains(token)) continue;
    if (settings.token_by_role.emplace(role, token).second)
      settings.special_tokens.push_back(token);
  }
}

/// `transformers` numbers added tokens in turn, whatever ids the files give them.
void refuse_gap_in_ids(const std::vector<AddedToken>& added, int next_id) {
  for (const AddedToken& token : added) {
    if (token.id > next_id) {
      throw InputError("the added token \"", printable(token.content), "\" has the id ", token.id,
                       ", but the next free one, which `transformers` gives it, is ", next_id);
    }
    if (token.id == next_id) ++next_id;
  }
}

Json post_processor_of_pair(const PairClass& kind, const FolderSettings& settings,
                            const std::vector<AddedToken>& added) {
  const auto token_for = [&](const char* role) {
    const auto found = std::ranges::find(added, settings.token_for(role), &AddedToken::content);
    if (found != added.end()) return *found;
    throw InputError("its ", role, " \"", settings.token_for(role), "\" is not in ", kVocabJson);
  };
  if (!kind.frames_text)
    return settings.add_bos_token == true ? start_template_json(token_for("bos_token")) : Json();
  const AddedToken start = token_for("cls_token");
  const AddedToken end = token_for("sep_token");
  return {{"type", "RobertaProcessing"},
          {"cls", Json::array({start.content, start.id})},
          {"sep", Json::array({end.content, end.id})},
          {"trim_offsets", true},
          {"add_prefix_space", settings.add_prefix_space.value_or(false)}};
}

Json text_steps_of_pair(const PairClass& kind, const FolderSettings& settings) {
  const Json in_bytes{{"type", "ByteLevel"},
                      {"add_prefix_space", settings.add_prefix_space.value_or(false)},
                      {"trim_offsets", true},
                      {"use_regex", kind.words == nullptr}};
  Json json{{"pre_tokenizer", in_bytes}, {"decoder", in_bytes}};
  if (kind.composes) json["normalizer"] = {{"type", "NFC"}};
  if (kind.words == nullptr) return json;
  const Json words{{"type", "Split"},
                   {"pattern", {{"Regex", kind.words}}},
                   {"behavior", "Isolated"},
                   {"invert", false}};
  json["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", Json::array({words, in_bytes})}};
  return json;
}

Json pair_as_json(const TokenizerFiles& files, std::vector<std::string>& disagreements) {
  FolderSettings settings = FolderSettings::read(files);
  const Json vocabulary = vocabulary_in(files.at(kVocabJson));
  const PairClass kind = class_of_pair(settings, vocabulary);
  add_default_tokens(kind, vocabulary, settings);
  const auto in_vocabulary = [&](const std::string& token) {
    return vocabulary.contains(token) ? std::optional<int>(vocabulary.at(token)) : std::nullopt;
  };
  std::vector<AddedToken> added;
  const int size = std::ranges::max_element(vocabulary)->get<int>() + 1;
  settings.merge_into(added, in_vocabulary, size, kVocabJson, disagreements);
  refuse_gap_in_ids(added, size);
  Json json = text_steps_of_pair(kind, settings);
  json["version"] = "1.0";
  json["added_tokens"] = added;
  json["post_processor"] = post_processor_of_pair(kind, settings, added);
  json["model"] = {{"type", "BPE"},
                   {"vocab", vocabulary},
                   {"merges", merges_in(files.at(kMergesText), vocabulary)}};
  return json;
}

}  // namespace

bool is_vocab_and_merges(const TokenizerFiles& files) {
  return files.contains(kVocabJson) && files.contains(kMergesText) &&
         !files.contains(kTokenizerJson) && !files.contains(kSentencePieceModel);
}

void take_class_from_model(std::string_view model_config, TokenizerFiles& files) {
  const Json model = io::parse_json_or_null(model_config);
  Json config = files.contains(kTokenizerConfig)
                    ? io::parse_json_or_null(files.at(kTokenizerConfig))
                    : Json::object();
  if (!model.is_object() || !config.is_object() || !config["tokenizer_class"].is_null()) return;
  Json name = model.value("tokenizer_class", Json());
  for (const PairClass& kind : pair_classes()) {
    for (const std::string& type : kind.model_types) {
      if (name.is_null() && model.value("model_type", Json()) == type) name = kind.name;
    }
  }
  if (name.is_null()) return;
  config["tokenizer_class"] = name;
  files[kTokenizerConfig] = config.dump(2);
}

std::string vocab_and_merges_as_json(const TokenizerFiles& files, const std::string& origin,
                                     std::vector<std::string>& disagreements) {
  try {
    return pair_as_json(files, disagreements).dump();
  } catch (const UnsupportedTokenizer& feature) {
    throw UnsupportedTokenizer(origin, " has a vocab.json with ", feature.what(),
                               ", so the steps around its merges are not known. Save it as a ",
                               "tokenizer.json");
  } catch (const InputError& error) {
    throw UnsupportedTokenizer(origin, ": ", error.what());
  }
}

}  // namespace meshtrain::data
