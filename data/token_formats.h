#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "io/file.h"

// The formats of token files that say how their ids are stored. docs/data.md describes them.
namespace meshtrain::data {

struct IdType {
  /// As in "uint16".
  [[nodiscard]] std::string name() const;
  bool operator==(const IdType&) const = default;

  int64_t bytes = 0;
  bool is_signed = false;
  bool big_endian = false;
};

constexpr IdType kUint16{.bytes = 2};
constexpr IdType kUint32{.bytes = 4};

/// The ids fill their file from `offset` to its end.
struct TokenLayout {
  std::string maker;  ///< empty for a raw file
  IdType type;
  int64_t offset = 0;
};

/// Whether it holds token ids, not documents.
bool is_token_file(const io::Path& path);
/// The .bin for an .idx, and otherwise the path itself.
io::Path file_with_ids(const io::Path& path);

/// From a header or a Megatron index, which must agree with the file's size. Nothing for raw ids.
std::optional<TokenLayout> declared_layout(const io::Path& path, std::string_view bytes);

}  // namespace meshtrain::data
