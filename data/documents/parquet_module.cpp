#include "data/documents/parquet_module.h"

#include <parquet/column_reader.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>

#include <array>

namespace meshtrain::data {
namespace {

/// Wraps an exception from the caller's callback, to tell it from Arrow's errors on a damaged file.
struct CallerFailure {
  std::exception_ptr cause;
};

/// Passes each cell to `take`, and returns the number of rows. It reads page by page, since a row
/// group may hold gigabytes.
template <class Take>
int64_t scan_column(parquet::ByteArrayReader& reader, const Take& take) {
  constexpr int64_t kBatch = 256;
  std::array<int16_t, kBatch> levels{};
  std::array<parquet::ByteArray, kBatch> cells;
  const int16_t present = reader.descr()->max_definition_level();
  int64_t rows = 0;
  while (reader.HasNext()) {
    int64_t cell_count = 0;
    const int64_t count =
        reader.ReadBatch(kBatch, levels.data(), nullptr, cells.data(), &cell_count);
    if (count == 0) break;
    const parquet::ByteArray* cell = cells.data();
    for (int64_t i = 0; i < count; ++i) {
      if (present > 0 && levels.at(i) < present) {
        take(std::nullopt);
        continue;
      }
      take(std::string_view(reinterpret_cast<const char*>(cell->ptr), cell->len));
      ++cell;
    }
    rows += count;
  }
  return rows;
}

void scan_file(ParquetScan& scan) {
  parquet::ReaderProperties properties;
  properties.enable_buffered_stream();
  properties.set_buffer_size(1 << 20);
  properties.set_page_checksum_verification(true);
  const auto file = parquet::ParquetFileReader::OpenFile(scan.path, false, properties);
  const auto metadata = file->metadata();
  int wanted = -1;
  for (int index = 0; index < metadata->num_columns(); ++index) {
    const parquet::ColumnDescriptor& column = *metadata->schema()->Column(index);
    if (column.physical_type() != parquet::Type::BYTE_ARRAY || column.max_repetition_level() > 0) {
      continue;
    }
    scan.text_columns.push_back(column.path()->ToDotString());
    if (scan.text_columns.back() == scan.column) wanted = index;
  }
  double done = 0;
  const auto take = [&](std::optional<std::string_view> cell) {
    try {
      scan.take(cell, ++done / std::max(1.0, static_cast<double>(metadata->num_rows())));
    } catch (...) {
      throw CallerFailure{std::current_exception()};
    }
  };
  for (int index = 0; wanted >= 0 && index < metadata->num_row_groups(); ++index) {
    const auto group = file->RowGroup(index);
    const auto column = group->Column(wanted);
    if (scan_column(static_cast<parquet::ByteArrayReader&>(*column), take) !=
        group->metadata()->num_rows()) {
      throw std::runtime_error("a row group lacks some of its rows");
    }
  }
}

}  // namespace

void meshtrain_scan_parquet(ParquetScan& scan) {
  try {
    scan_file(scan);
  } catch (const CallerFailure& failure) {
    std::rethrow_exception(failure.cause);
  } catch (const std::exception& error) {
    scan.damage = error.what();
  }
}

}  // namespace meshtrain::data
