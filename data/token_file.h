#pragma once

#include <cstdint>
#include <span>

#include "data/token_formats.h"

namespace meshtrain::data {

/// A memory-mapped file of token ids: raw, NumPy, llm.c or Megatron.
class TokenFile {
 public:
  /// A raw file's id type is `raw_type` if given, or else the one in its JSON sidecar. With
  /// neither, it is guessed: uint32 if ids sampled at that width all fit the vocabulary, otherwise
  /// uint16.
  TokenFile(const io::Path& path, std::optional<IdType> raw_type, int64_t vocab_size);

  [[nodiscard]] IdType type() const { return layout_.type; }
  /// Describes the format for the log, as in "uint16 ids".
  [[nodiscard]] std::string format() const;
  [[nodiscard]] int64_t size() const { return std::ssize(ids()) / type().bytes; }
  /// Reads ids from token offset `first` on. Throws InputError for an id outside the vocabulary.
  void read(int64_t first, std::span<int64_t> into) const;

 private:
  [[nodiscard]] std::string_view ids() const { return file_.bytes().substr(layout_.offset); }
  [[nodiscard]] IdType raw_type_by_description() const;
  [[nodiscard]] IdType raw_type_by_content() const;
  [[noreturn]] void refuse_id(int64_t index, IdType as) const;

  io::Path path_;
  io::MappedFile file_;
  int64_t vocab_size_;
  TokenLayout layout_;
};

}  // namespace meshtrain::data
