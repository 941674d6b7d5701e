#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "io/file.h"
#include "parallel/dtensor/spec.h"

namespace meshtrain::checkpoint {

/// The tensors of a Hugging Face folder, in one file or several.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(io::Path folder);

  [[nodiscard]] bool has(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] std::vector<std::string> names() const;
  /// An InputError unless there is this tensor, in this shape and a dtype that we read.
  void expect(const std::string& name, const parallel::Shape& shape) const;
  /// A view of the mapped file. Only the pages that are used get read.
  [[nodiscard]] at::Tensor map(const std::string& name) const;

 private:
  struct Entry {
    io::Path file;
    std::string dtype;
    parallel::Shape shape;
    int64_t begin;
    int64_t end;
  };

  void read_header(const io::Path& path);

  io::Path folder_;
  std::map<std::string, Entry> entries_;
};

struct TensorToWrite {
  std::string name;
  parallel::Shape shape;
  /// Called once, when the tensor's turn comes.
  std::function<at::Tensor()> values;
};

/// Writes model.safetensors, or numbered files of about `shard_bytes` with their index.
void write_safetensors(const io::Path& folder, const std::vector<TensorToWrite>& tensors,
                       c10::ScalarType dtype, int64_t shard_bytes);

}  // namespace meshtrain::checkpoint
