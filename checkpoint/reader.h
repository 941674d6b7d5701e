#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace meshtrain::checkpoint {

/// One `step-N` folder. Whatever it reads is checked against its hash, and throws Damaged.
class Reader {
 public:
  explicit Reader(io::Path folder);

  [[nodiscard]] const io::Path& folder() const { return folder_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// An InputError unless the checkpoint has this tensor, in this shape.
  void expect(const std::string& name, const parallel::Shape& shape) const;

  /// Fills `into`, of any floating dtype, with `box` of a tensor. Only the blocks that overlap the
  /// box are read.
  void read(const std::string& name, const parallel::Box& box, const at::Tensor& into);
  [[nodiscard]] at::Tensor read_whole(const std::string& name);
  [[nodiscard]] std::map<std::string, std::string> attachments();

  /// Reads everything, and describes each damaged file.
  [[nodiscard]] std::vector<std::string> verify();
  [[nodiscard]] int64_t bytes_read() const { return bytes_read_; }

 private:
  /// The first time, it checks the file's size and all bytes outside of its pieces.
  io::File open(const std::string& name);
  void read_piece(const std::string& name, const Piece& piece, const parallel::Box& box,
                  const at::Tensor& into);

  io::Path folder_;
  Manifest manifest_;
  std::map<std::string, std::vector<ByteRange>> piece_ranges_;
  std::set<std::string> checked_;
  int64_t bytes_read_ = 0;
};

}  // namespace meshtrain::checkpoint
