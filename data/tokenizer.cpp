#include "data/tokenizer.h"

#include <sentencepiece_processor.h>

#include <nlohmann/json.hpp>

#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

constexpr const char* kSentencePieceFile = "tokenizer.model";
constexpr const char* kHuggingFaceFile = "tokenizer.json";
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

/// Byte-level vocabularies spell each byte as a printable character: itself if it is one in
/// Latin-1, and otherwise the next free code point from 256 on.
nlohmann::json byte_vocabulary() {
  nlohmann::json vocabulary;
  int next_free = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const int point = printable ? byte : next_free++;
    const std::string two_bytes{static_cast<char>(0xC0 | (point >> 6)),
                                static_cast<char>(0x80 | (point & 0x3F))};
    vocabulary[point < 128 ? std::string(1, static_cast<char>(point)) : two_bytes] = byte;
  }
  return vocabulary;
}

}  // namespace

TokenizerFiles read_tokenizer_files(const io::Path& path) {
  if (!std::filesystem::is_directory(path)) {
    const bool is_json = lowercase(path.extension().string()) == ".json";
    return {{is_json ? kHuggingFaceFile : kSentencePieceFile, io::read_file(path)}};
  }
  TokenizerFiles files;
  for (const char* name : {kSentencePieceFile, kHuggingFaceFile, "tokenizer_config.json",
                           "special_tokens_map.json", "added_tokens.json", "vocab.json",
                           "merges.txt", "chat_template.jinja", "generation_config.json"}) {
    if (std::filesystem::exists(path / name)) files[name] = io::read_file(path / name);
  }
  // Settings for generation go with a tokenizer, but are not one.
  if (files.size() == 1) files.erase("generation_config.json");
  return files;
}

TokenizerFiles byte_tokenizer_files() {
  nlohmann::json tokenizer = nlohmann::json::parse(R"({
    "version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|end_of_text|>", "special": true, "lstrip": false,
                      "rstrip": false, "normalized": false, "single_word": false}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                      "use_regex": false},
    "model": {"type": "BPE", "merges": []}})");
  tokenizer["decoder"] = tokenizer["pre_tokenizer"];
  tokenizer["model"]["vocab"] = byte_vocabulary();
  return {{kHuggingFaceFile, tokenizer.dump()},
          {"tokenizer_config.json",
           R"({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end_of_text|>"})"}};
}

std::unique_ptr<Tokenizer> Tokenizer::load(const TokenizerFiles& files, const std::string& origin) {
  const auto json = files.find(kHuggingFaceFile);
  if (json != files.end() && json->second == byte_tokenizer_files().at(kHuggingFaceFile)) {
    return std::make_unique<ByteTokenizer>();
  }
  const auto model = files.find(kSentencePieceFile);
  if (model == files.end()) return nullptr;
  auto tokenizer = std::make_unique<SentencePiece>();
  if (tokenizer->load(model->second)) return tokenizer;
  // Llama 3 keeps a file of another format under this name, beside its tokenizer.json.
  if (json != files.end()) return nullptr;
  throw InputError(origin, " is not a sentencepiece model");
}

}  // namespace meshtrain::data
