#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Linking Arrow would make every rank load dozens of libraries at startup. So the code that needs
// it is a separate module, loaded with dlopen when the first Parquet, Arrow or CSV file is read.
namespace meshtrain::data {

/// The arguments and results of scanning one column of a Parquet, Arrow or CSV file.
struct ParquetScan {
  std::string path;
  std::string column;
  /// Called with each cell (nullopt for a null) and the fraction of the file's rows read so far.
  std::function<void(std::optional<std::string_view>, double)> take;

  // What the scan found.
  std::vector<std::string> text_columns;  ///< `take` is called only if `column` is among them
  std::string damage;                     ///< the error, if the file could not be read
  std::vector<std::string> id_columns;    ///< those with lists of integers

  /// If it is set, it is called in place of `take`, for one of `id_columns`.
  std::function<void(std::optional<std::span<const int64_t>>, double)> take_ids;
};

/// How a CSV file is laid out, which its header has shown.
struct CsvLayout {
  /// Reads up to that many bytes from the start of the file, and then the next. Another thread may
  /// call it, even after the scan has ended.
  using Read = std::function<std::string(size_t)>;

  std::function<Read()> open;
  char delimiter = ',';
  int header_lines = 1;
  int columns = 1;
  int wanted = 0;
  int32_t longest_row = 0;  ///< in bytes
  /// Called for a row with another number of cells, with its number and theirs.
  std::function<void(int64_t, int)> take_bad_row;
};

/// The argument and results of reading all of a small table.
struct RecordScan {
  enum class Format : uint8_t { kCsv, kParquet, kArrow };

  std::string_view bytes;
  Format format = Format::kCsv;
  std::vector<std::string> records;  ///< each row as a JSON object
  std::string damage;
};

extern "C" void meshtrain_scan_records(RecordScan& scan);
extern "C" void meshtrain_scan_parquet(ParquetScan& scan);
extern "C" void meshtrain_scan_arrow(ParquetScan& scan);
extern "C" void meshtrain_scan_csv(ParquetScan& scan, const CsvLayout& layout);

}  // namespace meshtrain::data
