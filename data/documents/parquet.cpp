#include <dlfcn.h>

#include <algorithm>

#include "data/documents/formats.h"
#include "data/documents/parquet_module.h"
#include "data/utf8.h"
#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

/// Loads the Parquet module from the program's RUNPATH and returns its entry point. The module is
/// never unloaded.
auto* load_scanner(const io::Path& path) {
  void* module = ::dlopen("libmeshtrain_parquet.so", RTLD_NOW | RTLD_LOCAL);
  void* function = module == nullptr ? nullptr : ::dlsym(module, "meshtrain_scan_parquet");
  if (function == nullptr) {
    throw InputError(path.string(), " is Parquet, which this build cannot read (", ::dlerror(),
                     "). Build with Apache Arrow, as `make` does where it finds conda, or convert "
                     "the file to JSON Lines");
  }
  return reinterpret_cast<decltype(&meshtrain_scan_parquet)>(function);
}

std::string fault_of(std::string_view text) {
  if (text.size() > kLargestRecord) return too_large();
  return valid_utf8_length(text) < text.size() ? "the text is not UTF-8" : "";
}

}  // namespace

void read_parquet(const io::Path& path, DocumentSink& sink) {
  const auto size = static_cast<double>(io::File::open(path).size());
  int64_t row = 0;
  ParquetScan scan{.path = path.string(), .column = sink.options().text_field};
  scan.take = [&](std::optional<std::string_view> cell, double share_done) {
    ++row;
    const std::string fault =
        cell ? fault_of(*cell) : concat("the field \"", scan.column, "\" is null");
    if (cell && fault.empty()) {
      sink.add(*cell);
    } else {
      sink.reject(concat(scan.path, ", row ", row, ": ", fault));
    }
    sink.report_position(static_cast<int64_t>(share_done * size));
  };
  load_scanner(path)(scan);
  if (!scan.damage.empty()) {
    throw InputError(scan.path, " is cut short, damaged or not Parquet",
                     row > 0 ? concat(" after row ", row) : "", ": ",
                     scan.damage.substr(0, scan.damage.find('\n')));
  }
  if (std::ranges::count(scan.text_columns, scan.column) == 0) {
    throw InputError(scan.path, " has no column of strings named \"", scan.column, "\". ",
                     text_field_advice(scan.text_columns));
  }
}

}  // namespace meshtrain::data
