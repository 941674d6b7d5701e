#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Linking Arrow would make every rank load dozens of libraries at startup. So the code that needs
// it is a separate module, loaded with dlopen when the first Parquet file is read.
namespace meshtrain::data {

/// The arguments and results of scanning one string column of a Parquet file.
struct ParquetScan {
  std::string path;
  std::string column;
  /// Called with each cell (nullopt for a null) and the fraction of the file's rows read so far.
  std::function<void(std::optional<std::string_view>, double)> take;

  // What the scan found.
  std::vector<std::string> text_columns;  ///< `take` is called only if `column` is among them
  std::string damage;                     ///< the error, if the file could not be read
};

extern "C" void meshtrain_scan_parquet(ParquetScan& scan);

}  // namespace meshtrain::data
