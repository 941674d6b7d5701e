#pragma once

#include <cstdint>
#include <span>

#include "data/token_formats.h"

namespace meshtrain::data {

/// A file of token ids in any of the formats, mapped into memory.
class TokenFile {
 public:
  /// Raw ids are of `raw_type`. Without one they go by FILE.json, and without that they are uint32
  /// if ids sampled at that width all fit the vocabulary.
  TokenFile(const io::Path& path, std::optional<IdType> raw_type, int64_t vocab_size);

  [[nodiscard]] IdType type() const { return layout_.type; }
  /// For the log, as in "uint16 ids".
  [[nodiscard]] std::string format() const;
  [[nodiscard]] int64_t size() const { return std::ssize(ids()) / type().bytes; }
  /// An id outside the vocabulary is an InputError.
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
