#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/outputs.h"
#include "parallel/dtensor/spec.h"

namespace meshtrain::checkpoint {

/// The dtypes that a caller takes for a stored tensor.
using StoredTypes = std::vector<c10::ScalarType>;

/// Returns those of a tensor that is not quantized.
StoredTypes plain_types();

/// Reads the tensors of a Hugging Face model folder, from one safetensors file or several. The
/// `weight_map` of an index decides which file a tensor comes from.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(io::Path folder);

  [[nodiscard]] bool has(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool is_empty(const std::string& name) const {
    return entries_.at(name).begin == entries_.at(name).end;
  }
  [[nodiscard]] bool has_type(const std::string& name, const StoredTypes& types) const;
  [[nodiscard]] const parallel::Shape& shape(const std::string& name) const {
    return entries_.at(name).shape;
  }
  /// Throws InputError unless the tensor exists with this shape and one of these dtypes.
  void expect(const std::string& name, const parallel::Shape& shape,
              const StoredTypes& types = plain_types()) const;
  /// Reads `count` slices of the first dimension. A read that fails is retried.
  [[nodiscard]] at::Tensor read_rows(const std::string& name, int64_t first, int64_t count,
                                     const StoredTypes& types = plain_types()) const;
  /// Reads a tensor of any number of dimensions.
  [[nodiscard]] at::Tensor read_whole(const std::string& name) const;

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
  std::map<std::string, io::Path> weight_map_;  ///< It is empty without an index.
  std::map<std::string, Entry> entries_;
};

/// A tensor for `write_safetensors`. Its values are produced lazily, to hold one tensor at a time.
struct TensorToWrite {
  std::string name;
  parallel::Shape shape;
  /// This is called once, just before the tensor is written.
  std::function<at::Tensor()> values;
  std::optional<c10::ScalarType> dtype;  ///< If it is set, it counts in place of the file's.
};

/// Adds model.safetensors to `outputs`, or numbered files of about `shard_bytes` with their index.
/// The caller publishes them. Other weights that would be loaded in place of these are cleared.
void write_safetensors(const io::Path& folder, const std::vector<TensorToWrite>& tensors,
                       c10::ScalarType dtype, int64_t shard_bytes, io::Outputs& outputs);
/// Whether `write_safetensors` gives its files such names.
bool is_safetensors_name(const std::string& name);

}  // namespace meshtrain::checkpoint
