// Chooses the kind of Tokenizer that some files hold. The two simple kinds are here too.

#include <sentencepiece_processor.h>

#include "data/tokenizers/byte_level.h"
#include "data/tokenizers/tokenizer.h"
#include "io/json.h"

namespace meshtrain::data {
namespace {

using io::Json;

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

}  // namespace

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
