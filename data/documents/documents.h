#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace meshtrain::data {

/// Of a line of JSON or a cell of Parquet, which must be held whole. A text file may have any size.
constexpr size_t kLargestRecord = size_t{64} << 20;
constexpr size_t kLargestPassage = size_t{1} << 18;

struct DocumentOptions {
  std::string text_field = "text";
  bool skip_bad = false;
};

/// A document, or a part of a long one. It is valid UTF-8.
struct Passage {
  std::string_view text;
  std::string_view context;  ///< the last characters of the passage before, in this document
  bool ends_document = true;
};
using TakePassage = std::function<void(const Passage&)>;

struct DocumentCounts {
  int64_t documents = 0;
  int64_t skipped = 0;
  std::string first_skipped;  ///< its place and its fault
};

/// Streams text, JSON Lines and Parquet files in order, under a progress bar titled `activity`.
/// Bad input is an InputError with the file and the place, and so is finding no document at all.
DocumentCounts read_documents(const std::vector<io::Path>& files, const DocumentOptions& options,
                              const std::string& activity, const TakePassage& take);

}  // namespace meshtrain::data
