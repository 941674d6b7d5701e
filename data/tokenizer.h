#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace meshtrain::data {

/// The contents of a tokenizer's files, by their names in a Hugging Face folder. This is the form
/// in which a tokenizer travels in checkpoints and exports.
using TokenizerFiles = std::map<std::string, std::string>;

/// From a sentencepiece model, or from the tokenizer files of a folder, which may have none.
TokenizerFiles read_tokenizer_files(const io::Path& path);
/// Bytes as ids 0-255, with 256 to end a document, described as Hugging Face reads it.
TokenizerFiles byte_tokenizer_files();

class Tokenizer {
 public:
  /// Null if the files are of a kind that we cannot run. `origin` names them in errors.
  static std::unique_ptr<Tokenizer> load(const TokenizerFiles& files, const std::string& origin);

  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  [[nodiscard]] virtual std::string kind() const = 0;
  [[nodiscard]] virtual int64_t vocab_size() const = 0;
  /// What stands before and after each document.
  [[nodiscard]] virtual std::optional<int64_t> bos_id() const = 0;
  [[nodiscard]] virtual std::optional<int64_t> eos_id() const = 0;
  /// Adds neither of those.
  [[nodiscard]] virtual std::vector<int> encode(std::string_view text) const = 0;
  [[nodiscard]] virtual std::string decode(const std::vector<int>& ids) const = 0;
};

}  // namespace meshtrain::data
