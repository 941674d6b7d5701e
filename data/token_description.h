#pragma once

#include <optional>

#include "data/documents/documents.h"
#include "data/token_formats.h"

namespace meshtrain::data {

/// What FILE.bin.json says of a raw FILE.bin. One that is written by hand needs only the type.
struct TokenDescription {
  static io::Path path_for(const io::Path& tokens);
  /// Nothing if the file has none.
  static std::optional<TokenDescription> read(const io::Path& tokens);
  void write(const io::Path& tokens_path) const;
  /// For a warning. It is empty if no document was skipped.
  [[nodiscard]] std::string skipped_note() const;

  IdType type;
  std::optional<int64_t> tokens;
  DocumentCounts counts;
  std::string tokenizer;
  int64_t vocab_size = 0;
  std::optional<int64_t> bos_id;
  std::optional<int64_t> eos_id;
};

/// The folder in which `meshtrain tokenize` leaves the tokenizer of a token file.
io::Path tokenizer_folder_for(const io::Path& tokens);

}  // namespace meshtrain::data
