#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace meshtrain::data {

/// The size limit of a JSON line or a Parquet cell, which must be held in memory whole. Plain text
/// files have no limit.
constexpr size_t kLargestRecord = size_t{64} << 20;
constexpr size_t kLargestPassage = size_t{1} << 18;

/// Which field of a record holds the text, and whether bad documents are skipped or are errors.
struct DocumentOptions {
  std::string text_field = "text";
  bool skip_bad = false;
};

/// A document, or one chunk of a document longer than `kLargestPassage`. It is valid UTF-8.
struct Passage {
  std::string_view text;
  std::string_view context;  ///< the end of the document's previous passage; empty for the first
  bool ends_document = true;
};
using TakePassage = std::function<void(const Passage&)>;

/// How many documents were read, and how many bad ones were skipped.
struct DocumentCounts {
  int64_t documents = 0;
  int64_t skipped = 0;
  std::string first_skipped;  ///< the location and error of the first skipped document
};

/// Streams text, JSON Lines and Parquet files to `take` in order, with a progress bar titled
/// `activity`. Throws InputError for bad input, with its file and location, or if there are no
/// documents.
DocumentCounts read_documents(const std::vector<io::Path>& files, const DocumentOptions& options,
                              const std::string& activity, const TakePassage& take);

}  // namespace meshtrain::data
