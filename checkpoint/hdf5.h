#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/manifest.h"

namespace meshtrain::checkpoint {

/// The little that we need of HDF5's C API, with its failures as Errors that name the file. HDF5
/// only lays files out: tensor data goes through plain reads and writes, which threads can share,
/// and whose errors cannot be lost in a cache. One file is open at a time in a process.
class Hdf5File {
 public:
  /// The first `user_block` bytes are left to the caller.
  static Hdf5File create(const io::Path& path, int64_t user_block = 0);
  static Hdf5File open(const io::Path& path);

  /// Sets aside room for a dataset, and returns where in the file it starts.
  [[nodiscard]] int64_t reserve(const std::string& name, const parallel::Shape& shape,
                                c10::ScalarType dtype) const;
  /// A virtual dataset over the datasets of that name in the pieces' files. Holes read as NaN.
  void add_virtual(const std::string& name, const StoredTensor& tensor) const;

  void write_text(const std::string& name, const std::string& text) const;
  [[nodiscard]] std::string read_text(const std::string& name) const;
  void write_attribute(const std::string& name, int64_t value) const;
  [[nodiscard]] int64_t read_attribute(const std::string& name) const;

  /// A full disk may show only here.
  void close();

 private:
  struct Open;
  explicit Hdf5File(std::shared_ptr<Open> open) : open_(std::move(open)) {}

  std::shared_ptr<Open> open_;
};

}  // namespace meshtrain::checkpoint
