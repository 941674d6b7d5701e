#pragma once

#include <cstdint>
#include <span>

#include "io/file.h"

namespace meshtrain::data {

enum class TokenWidth : uint8_t { kAuto = 0, kUint16 = 2, kUint32 = 4 };

/// A raw file of little-endian token ids, mapped into memory.
class TokenFile {
 public:
  /// `kAuto` goes by FILE.json if there is one. Otherwise it takes uint32 if ids sampled at that
  /// width all fit the vocabulary.
  TokenFile(io::Path path, TokenWidth width, int64_t vocab_size);

  [[nodiscard]] TokenWidth width() const { return width_; }
  [[nodiscard]] int64_t size() const { return std::ssize(file_.bytes()) / bytes_per_id(); }
  /// An id beyond the vocabulary is an InputError.
  void read(int64_t first, std::span<int64_t> into) const;

 private:
  [[nodiscard]] int64_t bytes_per_id() const { return static_cast<int64_t>(width_); }
  [[nodiscard]] TokenWidth detect_width() const;
  [[noreturn]] void refuse_id(int64_t id, int64_t index, TokenWidth width) const;

  io::Path path_;
  io::MappedFile file_;
  int64_t vocab_size_;
  TokenWidth width_;
};

}  // namespace meshtrain::data
