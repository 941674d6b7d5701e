#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Arrow brings dozens of libraries that every rank would load at its start. So the code that needs
// it is a module, which is loaded at the first Parquet file.
namespace meshtrain::data {

struct ParquetScan {
  std::string path;
  std::string column;
  /// Gets each cell, or nothing for a null, and the share of the file's rows that is done.
  std::function<void(std::optional<std::string_view>, double)> take;

  // What the scan found.
  std::vector<std::string> text_columns;  ///< `take` is called only if `column` is among them
  std::string damage;
};

extern "C" void meshtrain_scan_parquet(ParquetScan& scan);

}  // namespace meshtrain::data
