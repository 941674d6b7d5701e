// Reads Hugging Face's tokenizer.json. Whatever would change the ids, and is not implemented, is
// refused by name.

#include <simdjson.h>

#include <algorithm>

#include "data/tokenizers/byte_level.h"

namespace meshtrain::data {
namespace {

using Element = simdjson::dom::element;
using Vocabulary = std::unordered_map<std::string_view, int>;

constexpr int64_t kLargestId = (int64_t{1} << 24) - 1;
constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Returns a member of `object`, or nullopt if it is absent or null.
std::optional<Element> member(Element object, std::string_view name) {
  Element value;
  const bool present = object[name].get(value) == simdjson::SUCCESS && !value.is_null();
  return present ? std::optional(value) : std::nullopt;
}

bool flag(Element object, std::string_view name, bool usual = false) {
  const auto value = member(object, name);
  return value ? static_cast<bool>(*value) : usual;
}

std::string_view text(Element object, std::string_view name) {
  const auto value = member(object, name);
  return value ? std::string_view(*value) : "";
}

int id_of(Element value) {
  const int64_t id = value;
  if (id < 0 || id > kLargestId) throw UnsupportedTokenizer("the id ", id);
  return static_cast<int>(id);
}

/// Returns the steps of a stage, such as the normalizer, flattening each Sequence into the steps
/// under its key `list`.
std::vector<Element> steps_of(std::optional<Element> stage, std::string_view list) {
  if (!stage) return {};
  if (text(*stage, "type") != "Sequence") return {*stage};
  std::vector<Element> steps;
  for (const Element inner : simdjson::dom::array((*stage)[list])) {
    std::ranges::copy(steps_of(inner, list), std::back_inserter(steps));
  }
  return steps;
}

void read_normalizer(Element root, ByteLevelParts& parts) {
  const std::map<std::string_view, NormalForm> forms{{"NFC", NormalForm::kNfc},
                                                     {"NFD", NormalForm::kNfd},
                                                     {"NFKC", NormalForm::kNfkc},
                                                     {"NFKD", NormalForm::kNfkd}};
  for (const Element step : steps_of(member(root, "normalizer"), "normalizers")) {
    const auto form = forms.find(text(step, "type"));
    if (form == forms.end()) throw UnsupportedTokenizer("the normalizer ", text(step, "type"));
    parts.normal_forms.push_back(form->second);
  }
}

Pattern read_split(Element step) {
  const std::string_view behavior = text(step, "behavior");
  const bool only_matches = behavior == "Removed" && flag(step, "invert");
  if (behavior != "Isolated" && !only_matches) {
    throw UnsupportedTokenizer("the pre_tokenizer Split with the behavior ", behavior);
  }
  const Element pattern = step["pattern"];
  return Pattern(member(pattern, "Regex") ? std::string(text(pattern, "Regex"))
                                          : Pattern::literal(std::string_view(pattern["String"])),
                 !only_matches);
}

void read_pre_tokenizer(Element root, ByteLevelParts& parts) {
  bool in_bytes = false;
  for (const Element step : steps_of(member(root, "pre_tokenizer"), "pretokenizers")) {
    const std::string_view type = text(step, "type");
    if (in_bytes) throw UnsupportedTokenizer("the pre_tokenizer ", type, " after ByteLevel");
    if (type == "Split") {
      parts.splits.push_back(read_split(step));
    } else if (type == "Digits") {
      parts.splits.emplace_back(flag(step, "individual_digits") ? "\\p{N}" : "\\p{N}+");
    } else if (type == "ByteLevel") {
      in_bytes = true;
      parts.adds_prefix_space = flag(step, "add_prefix_space", true);
      if (flag(step, "use_regex", true)) parts.last_split.emplace(kGpt2Words);
    } else {
      throw UnsupportedTokenizer("the pre_tokenizer ", type);
    }
  }
  if (!in_bytes) throw UnsupportedTokenizer("BPE without the pre_tokenizer ByteLevel");
}

void refuse_other_models(Element model) {
  // Old files give no type.
  const std::string_view type = text(model, "type");
  if (type != "BPE" && !(type.empty() && member(model, "merges"))) {
    throw UnsupportedTokenizer("the model ", type.empty() ? "WordPiece or Unigram" : type);
  }
  for (const char* option : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text(model, option).empty()) throw UnsupportedTokenizer("the model's ", option);
  }
  if (const auto dropout = member(model, "dropout");
      dropout && static_cast<double>(*dropout) != 0) {
    throw UnsupportedTokenizer("the model's dropout");
  }
  if (flag(model, "byte_fallback")) throw UnsupportedTokenizer("the model's byte_fallback");
}

void refuse_other_stages(Element root) {
  for (const char* stage : {"truncation", "padding"}) {
    if (member(root, stage)) throw UnsupportedTokenizer("\"", stage, "\" other than null");
  }
  for (const Element step : steps_of(member(root, "decoder"), "decoders")) {
    if (text(step, "type") != "ByteLevel") {
      throw UnsupportedTokenizer("the decoder ", text(step, "type"));
    }
  }
}

void set_text(ByteLevelParts& parts, int id, std::string spelling) {
  parts.vocab_size = std::max<int64_t>(parts.vocab_size, id + 1);
  parts.text_of_id[id] = std::move(spelling);
}

/// Returns the bytes that a token stands for, or nullopt if it is not in the byte-level alphabet.
std::optional<std::string> bytes_of(std::string_view token, const Vocabulary& byte_of_letter) {
  std::string bytes;
  while (!token.empty()) {
    const auto found = byte_of_letter.find(token.substr(0, (token[0] & 0x80) == 0 ? 1 : 2));
    if (found == byte_of_letter.end()) return std::nullopt;
    bytes += static_cast<char>(found->second);
    token.remove_prefix(found->first.size());
  }
  return bytes;
}

Vocabulary read_vocabulary(Element model, ByteLevelParts& parts) {
  const std::array<std::string, 256> alphabet = byte_alphabet();
  Vocabulary byte_of_letter;
  for (int byte = 0; byte < 256; ++byte) byte_of_letter[alphabet.at(byte)] = byte;
  const bool ignores_merges = flag(model, "ignore_merges");
  Vocabulary vocabulary;
  for (const auto [token, value] : simdjson::dom::object(model["vocab"])) {
    const int id = vocabulary[token] = id_of(value);
    const std::optional<std::string> bytes = bytes_of(token, byte_of_letter);
    set_text(parts, id, bytes.value_or(std::string(token)));
    if (bytes && ignores_merges) parts.whole_words[*bytes] = id;
    if (bytes && bytes->size() == 1) {
      parts.id_of_byte.at(static_cast<unsigned char>(bytes->front())) = id;
    }
  }
  if (const auto unknown = vocabulary.find(text(model, "unk_token")); unknown != vocabulary.end()) {
    for (std::optional<int>& id : parts.id_of_byte) {
      if (!id && flag(model, "fuse_unk")) throw UnsupportedTokenizer("the model's fuse_unk");
      id = id.value_or(unknown->second);
    }
  }
  return vocabulary;
}

void read_merges(Element model, const Vocabulary& vocabulary, ByteLevelParts& parts) {
  const auto find = [&](std::string_view token) {
    const auto found = vocabulary.find(token);
    if (found == vocabulary.end()) {
      throw InputError("its merges need the token \"", token, "\", which its vocab lacks");
    }
    return found->second;
  };
  for (const Element merge : simdjson::dom::array(model["merges"])) {
    std::string_view left = merge.is_array() ? std::string_view(merge.at(0)) : merge;
    std::string_view right;
    if (merge.is_array()) {
      right = std::string_view(merge.at(1));
    } else {
      if (left.starts_with("#version")) continue;
      const size_t space = std::min(left.size(), left.find(' '));
      right = left.substr(std::min(left.size(), space + 1));
      left = left.substr(0, space);
    }
    parts.merges.add(find(left), find(right), find(std::string(left).append(right)));
  }
}

/// Special tokens are never matched in text, so a document that spells one is encoded as plain
/// text.
void read_added_tokens(Element root, Vocabulary& vocabulary, ByteLevelParts& parts) {
  const auto tokens = member(root, "added_tokens");
  if (!tokens) return;
  for (const Element token : simdjson::dom::array(*tokens)) {
    const std::string content(text(token, "content"));
    const int id = vocabulary.try_emplace(text(token, "content"), id_of(token["id"])).first->second;
    if (flag(token, "special")) {
      set_text(parts, id, "");
      parts.whole_words.erase(content);
      continue;
    }
    for (const char* option : {"lstrip", "rstrip", "single_word"}) {
      if (flag(token, option)) throw UnsupportedTokenizer(option, " on the added token ", content);
    }
    set_text(parts, id, content);
    if (flag(token, "normalized")) {
      parts.added_to_normal_text.add(normalize(content, parts.normal_forms), id);
    } else {
      parts.added_to_raw_text.add(content, id);
    }
  }
}

void read_template(Element step, ByteLevelParts& parts) {
  std::optional<int64_t>* marker = &parts.bos_id;
  for (const Element piece : simdjson::dom::array(step["single"])) {
    const auto special = member(piece, "SpecialToken");
    if (!special) {
      marker = &parts.eos_id;
      continue;
    }
    for (const Element id :
         simdjson::dom::array(step["special_tokens"][text(*special, "id")]["ids"])) {
      if (*marker) throw UnsupportedTokenizer("TemplateProcessing with two tokens on one side");
      *marker = id_of(id);
    }
  }
}

void read_post_processor(Element root, ByteLevelParts& parts) {
  for (const Element step : steps_of(member(root, "post_processor"), "processors")) {
    const std::string_view type = text(step, "type");
    if (type == "TemplateProcessing") {
      read_template(step, parts);
    } else if (type == "RobertaProcessing" || type == "BertProcessing") {
      parts.bos_id = id_of(step["cls"].at(1));
      parts.eos_id = id_of(step["sep"].at(1));
    } else if (type != "ByteLevel") {  // which only moves offsets
      throw UnsupportedTokenizer("the post_processor ", type);
    }
  }
  if (std::max(parts.bos_id, parts.eos_id) >= parts.vocab_size) {
    throw InputError("its post_processor adds an id that its vocab lacks");
  }
}

/// Returns candidates for the EOS token: those that the config files name, then common ones.
std::vector<std::string> end_token_names(const TokenizerFiles& files) {
  std::vector<std::string> names;
  simdjson::dom::parser parser;
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!files.contains(file)) continue;
    Element root;
    if (parser.parse(std::string(io::without_byte_order_mark(files.at(file)))).get(root) !=
        simdjson::SUCCESS) {
      throw InputError(file, " beside it is not valid JSON");
    }
    if (const auto token = member(root, "eos_token")) {
      names.emplace_back(token->is_object() ? text(*token, "content") : std::string_view(*token));
    }
  }
  names.insert(names.end(), {"<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]"});
  return names;
}

ByteLevelParts parse(const TokenizerFiles& files) {
  simdjson::dom::parser parser;
  const simdjson::padded_string contents(io::without_byte_order_mark(files.at(kTokenizerJson)));
  const Element root = parser.parse(contents);
  const Element model = root["model"];
  ByteLevelParts parts;
  refuse_other_models(model);
  read_normalizer(root, parts);
  read_pre_tokenizer(root, parts);
  refuse_other_stages(root);
  Vocabulary vocabulary = read_vocabulary(model, parts);
  read_merges(model, vocabulary, parts);
  read_added_tokens(root, vocabulary, parts);
  read_post_processor(root, parts);
  for (const std::string& name : end_token_names(files)) {
    if (!parts.eos_id && vocabulary.contains(name)) parts.eos_id = vocabulary.at(name);
  }
  return parts;
}

}  // namespace

ByteLevelParts parse_tokenizer_json(const TokenizerFiles& files, const std::string& origin) {
  try {
    return parse(files);
  } catch (const UnsupportedTokenizer& feature) {
    throw UnsupportedTokenizer(origin, ": its tokenizer.json has ", feature.what(),
                               ", which meshtrain does not implement. It runs byte-level BPE and "
                               "sentencepiece models");
  } catch (const std::exception& error) {
    throw UnsupportedTokenizer(origin, " is not a valid tokenizer.json: ", error.what());
  }
}

}  // namespace meshtrain::data
