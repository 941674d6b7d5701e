#include "data/inputs.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <span>

#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

namespace fs = std::filesystem;

bool has_wildcard(const std::string& name) {
  return name.find_first_of("*?[") != std::string::npos;
}

/// Whether this is a sidecar of a token file (index, description, tokenizer) or a partial write.
bool is_companion(const io::Path& path) {
  if (io::has_extension(path, {".idx", ".partial"})) return true;
  return io::has_extension(path, {".json", ".tokenizer"}) &&
         io::has_extension(path.stem(), {".bin"});
}

/// Whether this is one of the metadata files that dataset hubs and Spark put beside the data.
bool is_metadata(const io::Path& path) {
  const std::set<std::string> notices{"readme", "license", "licence"};
  const std::set<std::string> names{
      "_success",           "_metadata",         "_common_metadata", "dataset_info.json",
      "dataset_infos.json", "dataset_dict.json", "state.json",       "__macosx"};
  return notices.contains(lowercase(path.stem().string())) ||
         names.contains(lowercase(path.filename().string()));
}

class Search {
 public:
  explicit Search(const std::vector<io::Path>& excluded) : excluded_(&excluded) {}

  void take(const io::Path& path) {
    if (!fs::is_directory(path)) {
      if (fs::exists(path) && !fs::is_regular_file(path)) {
        throw InputError(path.string(), " is a pipe or a device. Save its contents to a file");
      }
      found_.insert(path.string());
      return;
    }
    if (!visited_.insert(fs::canonical(path)).second) return;  // links may form a loop
    for (const io::Path& entry : entries_of(path)) {
      if (!is_metadata(entry)) take(entry);
    }
  }

  void match(const io::Path& base, std::span<const io::Path> parts) {
    if (parts.empty()) {
      if (fs::exists(fs::symlink_status(base))) take(base);
      return;
    }
    const std::string part = parts.front().string();
    if (!has_wildcard(part) || fs::exists(base / part)) {
      match(base / part, parts.subspan(1));
      return;
    }
    if (part == "**") match(base.empty() && parts.size() == 1 ? "." : base, parts.subspan(1));
    for (const io::Path& entry : entries_of(base)) {
      if (part == "**") {
        if (fs::is_directory(fs::symlink_status(entry))) match(entry, parts);
      } else if (::fnmatch(part.c_str(), entry.filename().c_str(), 0) == 0) {
        match(entry, parts.subspan(1));
      }
    }
  }

  [[nodiscard]] std::vector<io::Path> found() const { return {found_.begin(), found_.end()}; }

 private:
  [[nodiscard]] std::set<io::Path> entries_of(const io::Path& folder) const {
    std::set<io::Path> entries;
    if (!folder.empty() && !fs::is_directory(folder)) return entries;
    for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder)) {
      const io::Path name = entry.path().filename();
      const auto is_entry = [&](const io::Path& other) {
        std::error_code absent;
        return fs::equivalent(entry.path(), other, absent);
      };
      if (!name.string().starts_with('.') && !is_companion(name) &&
          std::ranges::none_of(*excluded_, is_entry)) {
        entries.insert(folder / name);
      }
    }
    return entries;
  }

  const std::vector<io::Path>* excluded_;
  std::set<std::string> found_;
  std::set<io::Path> visited_;
};

}  // namespace

std::vector<io::Path> find_inputs(const std::string& pattern,
                                  const std::vector<io::Path>& excluded) {
  if (pattern.empty()) return {};
  try {
    // Megatron's users name a pair of files by their common prefix.
    if (!fs::exists(pattern) && fs::exists(pattern + ".idx")) return {pattern + ".idx"};
    const io::Path path = pattern;
    Search search(excluded);
    search.match({}, std::vector<io::Path>(path.begin(), path.end()));
    return search.found();
  } catch (const fs::filesystem_error& error) {
    throw InputError("cannot read ", error.path1().empty() ? pattern : error.path1().string(), ": ",
                     error.code().message());
  }
}

}  // namespace meshtrain::data
