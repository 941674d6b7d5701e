#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace meshtrain::io {

using Path = std::filesystem::path;

/// An owned file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(const Descriptor&) = delete;
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

/// An open file whose errors name it. Failures to read are InputErrors, failures to write Errors.
/// Reads and writes carry their own offset, so threads may share a File.
class File {
 public:
  static File open(const Path& path);
  /// Empties the file if it exists.
  static File create(const Path& path);
  /// Keeps the contents, and creates the file if it is missing.
  static File update(const Path& path);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;
  void read(int64_t offset, void* into, int64_t bytes) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t bytes) const;
  void write(int64_t offset, std::string_view bytes) const;
  /// Has the disk begin on a range, so that `sync` finds little left to do.
  void start_writeback(int64_t offset, int64_t bytes) const;
  void sync() const;
  /// Takes an exclusive lock, which lasts until the File is closed. False if another process still
  /// holds it after `patience_seconds`. Where the file system has no locks, it is always had.
  [[nodiscard]] bool lock(double patience_seconds) const;

 private:
  friend class MappedFile;
  friend class PendingFile;
  File(Path path, int flags);
  File(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  Path path_;
  Descriptor descriptor_;
};

/// A whole file, mapped for reading. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  [[nodiscard]] std::string_view bytes() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

/// A file that appears under its name only once `commit` has made it whole and durable. Where the
/// file system allows, it has no name until then, so that even a kill leaves nothing behind.
class PendingFile {
 public:
  explicit PendingFile(const Path& path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  [[nodiscard]] int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void commit();

 private:
  Path partial_path_;
  File file_;
  bool is_nameless_ = false;
  int64_t size_ = 0;
};

/// In any letter case. `extensions` are in lower case, with their dot.
bool has_extension(const Path& path, std::initializer_list<std::string_view> extensions);
/// Whether it can only mean a file directly inside a folder. A name from a file must pass this.
bool is_plain_name(std::string_view name);
int64_t total_size(const std::vector<Path>& files);
/// Also reads pipes, such as a shell's process substitution.
std::string read_file(const Path& path);
/// A reader, or a crash, sees either the old contents or the new.
void replace_file(const Path& path, std::string_view contents);
/// With its parents.
void make_folder(const Path& path);
/// Makes the creation and renaming of the folder's entries durable.
void sync_folder(const Path& path);
std::string_view without_byte_order_mark(std::string_view text);
/// Whether the text starts with UTF-16's mark.
bool is_utf16(std::string_view text);
/// An InputError that names `origin`, if it does.
void refuse_utf16(std::string_view text, const std::string& origin);

}  // namespace meshtrain::io
