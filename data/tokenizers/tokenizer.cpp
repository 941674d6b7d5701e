#include "data/tokenizers/tokenizer.h"

#include <sentencepiece_processor.h>

#include <algorithm>

#include "data/tokenizers/byte_level.h"
#include "io/json.h"

namespace meshtrain::data {
namespace {

namespace fs = std::filesystem;
using io::Json;

constexpr std::array kFileNames{kSentencePieceModel,
                                kTokenizerJson,
                                "tokenizer_config.json",
                                "special_tokens_map.json",
                                "added_tokens.json",
                                "vocab.json",
                                "merges.txt",
                                "chat_template.jinja",
                                "generation_config.json"};
constexpr int kEndOfBytes = 256;

class ByteTokenizer final : public Tokenizer {
 public:
  [[nodiscard]] std::string kind() const override { return "bytes"; }
  [[nodiscard]] int64_t vocab_size() const override { return kEndOfBytes + 1; }
  [[nodiscard]] std::optional<int64_t> bos_id() const override { return std::nullopt; }
  [[nodiscard]] std::optional<int64_t> eos_id() const override { return kEndOfBytes; }

  [[nodiscard]] std::vector<int> encode(std::string_view text) const override {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    return {bytes, bytes + text.size()};
  }

  [[nodiscard]] std::string decode(const std::vector<int>& ids) const override {
    std::string text;
    for (const int id : ids) {
      if (id < kEndOfBytes) text += static_cast<char>(id);
    }
    return text;
  }
};

class SentencePiece final : public Tokenizer {
 public:
  bool load(const std::string& model) { return processor_.LoadFromSerializedProto(model).ok(); }

  [[nodiscard]] std::string kind() const override { return "sentencepiece"; }
  [[nodiscard]] int64_t vocab_size() const override { return processor_.GetPieceSize(); }
  [[nodiscard]] std::optional<int64_t> bos_id() const override {
    return if_set(processor_.bos_id());
  }
  [[nodiscard]] std::optional<int64_t> eos_id() const override {
    return if_set(processor_.eos_id());
  }

  [[nodiscard]] std::vector<int> encode(std::string_view text) const override {
    std::vector<int> ids;
    const auto status = processor_.Encode({text.data(), text.size()}, &ids);
    if (!status.ok()) throw Error("sentencepiece failed: ", status.ToString());
    return ids;
  }

  [[nodiscard]] std::string decode(const std::vector<int>& ids) const override {
    return processor_.DecodeIds(ids);
  }

 private:
  static std::optional<int64_t> if_set(int id) {
    return id < 0 ? std::nullopt : std::optional<int64_t>(id);
  }

  sentencepiece::SentencePieceProcessor processor_;
};

bool looks_like_json(std::string_view contents) {
  contents = io::without_byte_order_mark(contents);
  const size_t first = contents.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && contents[first] == '{';
}

}  // namespace

TokenizerFiles read_tokenizer_files(const io::Path& path) {
  if (fs::is_directory(path)) {
    TokenizerFiles files;
    for (const char* name : kFileNames) {
      if (fs::exists(path / name)) files[name] = io::read_file(path / name);
    }
    // Settings for generation go with a tokenizer, but are not one.
    if (files.size() == 1) files.erase("generation_config.json");
    return files;
  }
  const std::string contents = io::read_file(path);
  if (path.filename() == kTokenizerJson) {
    TokenizerFiles files = read_tokenizer_files(fs::absolute(path).parent_path());
    files.erase(kSentencePieceModel);
    return files;
  }
  const bool is_json = io::has_extension(path, {".json"}) || looks_like_json(contents);
  return {{is_json ? kTokenizerJson : kSentencePieceModel, contents}};
}

void write_tokenizer_files(const TokenizerFiles& files, const io::Path& folder) {
  io::make_folder(folder);
  for (const char* name : kFileNames) {
    if (!files.contains(name)) fs::remove(folder / name);
  }
  for (const auto& [name, contents] : files) io::replace_file(folder / name, contents);
}

TokenizerFiles with_tokenizer_class(TokenizerFiles files, std::optional<int64_t> eos_id) {
  constexpr const char* kSettings = "tokenizer_config.json";
  if (!files.contains(kTokenizerJson) || files.contains(kSentencePieceModel)) return files;
  Json settings =
      files.contains(kSettings) ? io::parse_json_or_null(files.at(kSettings)) : Json::object();
  if (!settings.is_object() || settings.contains("tokenizer_class")) return files;
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  Json tokenizer = io::parse_json_or_null(files.at(kTokenizerJson));
  for (Json& token : tokenizer["added_tokens"]) {
    if (token["id"] == eos_id.value_or(-1)) settings.emplace("eos_token", token["content"]);
  }
  files[kSettings] = settings.dump(2);
  return files;
}

bool same_tokenizer(const TokenizerFiles& first, const TokenizerFiles& second) {
  return std::ranges::any_of(
      std::array{kSentencePieceModel, kTokenizerJson}, [&](const char* name) {
        return first.contains(name) && second.contains(name) && first.at(name) == second.at(name);
      });
}

TokenizerFiles byte_tokenizer_files() {
  Json tokenizer = Json::parse(R"({
    "version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|end_of_text|>", "special": true, "lstrip": false,
                      "rstrip": false, "normalized": false, "single_word": false}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                      "use_regex": false},
    "model": {"type": "BPE", "merges": []}})");
  tokenizer["decoder"] = tokenizer["pre_tokenizer"];
  int id = 0;
  for (const std::string& letter : byte_alphabet()) tokenizer["model"]["vocab"][letter] = id++;
  return {{kTokenizerJson, tokenizer.dump()},
          {"tokenizer_config.json",
           R"({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end_of_text|>"})"}};
}

std::unique_ptr<Tokenizer> Tokenizer::load(const TokenizerFiles& files, const std::string& origin) {
  if (same_tokenizer(files, byte_tokenizer_files())) return std::make_unique<ByteTokenizer>();
  const auto model = files.find(kSentencePieceModel);
  if (auto tokenizer = std::make_unique<SentencePiece>();
      model != files.end() && tokenizer->load(model->second)) {
    return tokenizer;
  }
  // Llama 3 keeps a file of another format as tokenizer.model, beside its tokenizer.json.
  if (files.contains(kTokenizerJson)) {
    return make_byte_level_tokenizer(parse_tokenizer_json(files, origin));
  }
  if (model != files.end()) {
    throw InputError(origin, " is not a sentencepiece model, nor a tokenizer.json");
  }
  throw UnsupportedTokenizer(origin, " has neither a tokenizer.json nor a tokenizer.model");
}

std::unique_ptr<Tokenizer> Tokenizer::load_if_supported(const TokenizerFiles& files,
                                                        const std::string& origin) {
  try {
    return load(files, origin);
  } catch (const UnsupportedTokenizer&) {
    return nullptr;
  }
}

}  // namespace meshtrain::data
