#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "diagnostics/error.h"
#include "io/file.h"

namespace meshtrain::data {

/// The contents of a tokenizer's files, by their names in a Hugging Face folder. This is the form
/// in which a tokenizer travels in checkpoints and exports.
using TokenizerFiles = std::map<std::string, std::string>;

constexpr const char* kSentencePieceModel = "tokenizer.model";
constexpr const char* kTokenizerJson = "tokenizer.json";

/// From a sentencepiece model, a tokenizer.json with the settings beside it, or a folder, which may
/// have no such files.
TokenizerFiles read_tokenizer_files(const io::Path& path);
/// Makes the folder hold these, and no other tokenizer's.
void write_tokenizer_files(const TokenizerFiles& files, const io::Path& folder);
/// Removes each file that a tokenizer may have, unless it is one of `files`.
void remove_other_tokenizer_files(const TokenizerFiles& files, const io::Path& folder);
/// Bytes as ids 0-255, with 256 to end a document, described as Hugging Face reads it.
TokenizerFiles byte_tokenizer_files();
/// Makes sure that `transformers` takes a tokenizer.json as it is. Unless the files name a class,
/// it would take that of the model's family, which splits text in its own way.
TokenizerFiles with_tokenizer_class(TokenizerFiles files, std::optional<int64_t> eos_id);
/// Whether they have a model in common. Their other files may differ.
bool same_tokenizer(const TokenizerFiles& first, const TokenizerFiles& second);

/// The files hold no tokenizer that we can run. The message names what stands in the way.
class UnsupportedTokenizer : public InputError {
 public:
  using InputError::InputError;
};

/// Turns text into token ids and back. Threads may share one.
class Tokenizer {
 public:
  /// `origin` names the files in errors.
  static std::unique_ptr<Tokenizer> load(const TokenizerFiles& files, const std::string& origin);
  /// Returns null where `load` throws UnsupportedTokenizer. Such files can still travel with a
  /// model.
  static std::unique_ptr<Tokenizer> load_if_supported(const TokenizerFiles& files,
                                                      const std::string& origin);

  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  [[nodiscard]] virtual std::string kind() const = 0;
  [[nodiscard]] virtual int64_t vocab_size() const = 0;
  /// What stands before and after each document.
  [[nodiscard]] virtual std::optional<int64_t> bos_id() const = 0;
  [[nodiscard]] virtual std::optional<int64_t> eos_id() const = 0;
  /// Adds neither of those, and takes the spelling of a special token as text. `text` is valid
  /// UTF-8.
  [[nodiscard]] virtual std::vector<int> encode(std::string_view text) const = 0;
  [[nodiscard]] virtual std::string decode(const std::vector<int>& ids) const = 0;
};

}  // namespace meshtrain::data
