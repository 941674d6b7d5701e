#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "io/file.h"

namespace meshtrain::data {

/// A file's contents from start to end, decompressed if they begin as gzip or zstd do.
class ByteStream {
 public:
  class Decoder;

  explicit ByteStream(const io::Path& path);
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;
  ~ByteStream();

  /// Appends until `buffer` holds `size` bytes. False if the contents end before that.
  bool fill(std::string& buffer, size_t size);
  /// How far into the file on disk it has come.
  [[nodiscard]] int64_t position() const { return position_; }

 private:
  void read_chunk();

  io::File file_;
  int64_t size_;
  int64_t position_ = 0;
  std::string chunk_;
  std::string_view unread_;  ///< of `chunk_`
  std::unique_ptr<Decoder> decoder_;
};

}  // namespace meshtrain::data
