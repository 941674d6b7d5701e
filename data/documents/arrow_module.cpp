// The part of the Parquet module that reads Arrow's own files, and CSV.

#include <arrow/array.h>
#include <arrow/buffer.h>
#include <arrow/csv/reader.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "data/documents/detail/arrow_errors.h"
#include "data/documents/detail/scan_errors.h"
#include "data/documents/parquet_module.h"

namespace meshtrain::data {
namespace {

/// The indices that lead to a column, through the structs that it lies in.
using ColumnPath = std::vector<int>;

bool holds_text(const arrow::DataType& type) {
  if (const auto* coded = dynamic_cast<const arrow::DictionaryType*>(&type)) {
    return holds_text(*coded->value_type());
  }
  return arrow::is_base_binary_like(type.id()) || type.name() == "utf8_view";
}

void list_columns(const arrow::FieldVector& fields, const std::string& prefix, ColumnPath path,
                  ParquetScan& scan, ColumnPath& wanted) {
  path.push_back(-1);
  for (const auto& field : fields) {
    ++path.back();
    const std::string name = prefix + field->name();
    const arrow::DataType& type = *field->type();
    if (type.id() == arrow::Type::STRUCT)
      list_columns(type.fields(), name + ".", path, scan, wanted);
    const bool has_ids =
        arrow::is_list_like(type.id()) && arrow::is_integer(type.field(0)->type()->id());
    if (!has_ids && !holds_text(type)) continue;
    (has_ids ? scan.id_columns : scan.text_columns).push_back(name);
    if (name == scan.column && has_ids == static_cast<bool>(scan.take_ids)) wanted = path;
  }
}

template <class... Arrays>
std::vector<int64_t> integers_of(const arrow::Array& list) {
  std::vector<int64_t> ids;
  const auto copy = [&](const auto* typed) {
    if (typed != nullptr) ids.assign(typed->raw_values(), typed->raw_values() + typed->length());
  };
  (copy(dynamic_cast<const Arrays*>(&list)), ...);
  return ids;
}

void take_cell(std::shared_ptr<arrow::Scalar> cell, const ParquetScan& scan, double share_done) {
  if (cell->is_valid && cell->type->id() == arrow::Type::DICTIONARY) {
    cell = checked(static_cast<const arrow::DictionaryScalar&>(*cell).GetEncodedValue());
  }
  if (!scan.take_ids) {
    std::optional<std::string_view> text;
    if (cell->is_valid) text = static_cast<const arrow::BaseBinaryScalar&>(*cell).view();
    call_back(scan.take, text, share_done);
    return;
  }
  const auto& list = static_cast<const arrow::BaseListScalar&>(*cell).value;
  if (!cell->is_valid || list->null_count() > 0) {
    call_back(scan.take_ids, std::nullopt, share_done);
    return;
  }
  call_back(
      scan.take_ids,
      integers_of<arrow::Int8Array, arrow::UInt8Array, arrow::Int16Array, arrow::UInt16Array,
                  arrow::Int32Array, arrow::UInt32Array, arrow::Int64Array, arrow::UInt64Array>(
          *list),
      share_done);
}

void take_batch(const arrow::RecordBatch& batch, const ColumnPath& path, const ParquetScan& scan,
                double share_done) {
  std::shared_ptr<arrow::Array> column = batch.column(path.front());
  check(column->ValidateFull());
  for (const int index : std::span(path).subspan(1)) {
    column = checked(static_cast<const arrow::StructArray&>(*column).GetFlattenedField(index));
  }
  for (int64_t row = 0; row < column->length(); ++row) {
    take_cell(checked(column->GetScalar(row)), scan, share_done);
  }
}

void scan_arrow(ParquetScan& scan) {
  const auto file = checked(arrow::io::ReadableFile::Open(scan.path));
  ColumnPath wanted;
  if (checked(file->Read(6))->ToString() == "ARROW1") {
    const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file));
    list_columns(reader->schema()->fields(), "", {}, scan, wanted);
    const int batches = wanted.empty() ? 0 : reader->num_record_batches();
    for (int i = 0; i < batches; ++i) {
      take_batch(*checked(reader->ReadRecordBatch(i)), wanted, scan, 1.0 * i / batches);
    }
    return;
  }
  check(file->Seek(0));
  const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(file));
  list_columns(reader->schema()->fields(), "", {}, scan, wanted);
  if (wanted.empty()) return;
  const auto size = static_cast<double>(checked(file->GetSize()));
  while (const auto batch = checked(reader->Next())) {
    take_batch(*batch, wanted, scan, static_cast<double>(checked(file->Tell())) / size);
  }
}

class CallbackStream final : public arrow::io::InputStream {
 public:
  explicit CallbackStream(CsvLayout::Read read) : read_(std::move(read)) {}

  arrow::Status Close() override { return arrow::Status::OK(); }
  [[nodiscard]] bool closed() const override { return false; }
  [[nodiscard]] arrow::Result<int64_t> Tell() const override {
    return arrow::Status::NotImplemented("Tell");
  }
  arrow::Result<int64_t> Read(int64_t /*bytes*/, void* /*into*/) override {
    return arrow::Status::NotImplemented("Read into a buffer");
  }
  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t bytes) override {
    try {
      return arrow::Buffer::FromString(read_(bytes));
    } catch (const std::exception& error) {
      return arrow::Status::IOError(error.what());
    }
  }

 private:
  CsvLayout::Read read_;
};

/// The rows with a wrong number of cells, which one of Arrow's threads may report at any time.
struct BadRows {
  std::mutex mutex;
  std::map<int64_t, int> cells_by_number;  ///< 0 for a line of spaces, which is ignored
};

/// Arrow reads in blocks, and a row must fit into one. The first `done` rows are left out, and
/// `done` counts on. A row's number includes the header's lines, as Arrow's do.
void scan_csv_blocks(const ParquetScan& scan, const CsvLayout& layout, int32_t block_size,
                     int64_t& done) {
  arrow::csv::ReadOptions reading;
  reading.use_threads = false;
  reading.block_size = block_size;
  reading.skip_rows = layout.header_lines;
  for (int i = 0; i < layout.columns; ++i) reading.column_names.push_back(std::to_string(i));
  const auto bad = std::make_shared<BadRows>();
  arrow::csv::ParseOptions parsing;
  parsing.delimiter = layout.delimiter;
  parsing.newlines_in_values = true;
  parsing.invalid_row_handler = [bad](const arrow::csv::InvalidRow& row) {
    const std::scoped_lock lock(bad->mutex);
    const bool is_blank = row.text.find_first_not_of(" \t") == std::string_view::npos;
    bad->cells_by_number[row.number] = is_blank ? 0 : row.actual_columns;
    return arrow::csv::InvalidRowResult::Skip;
  };
  arrow::csv::ConvertOptions converting;
  converting.include_columns = {reading.column_names.at(layout.wanted)};
  converting.column_types[converting.include_columns[0]] = arrow::binary();
  const auto reader = checked(arrow::csv::StreamingReader::Make(
      arrow::io::default_io_context(), std::make_shared<CallbackStream>(layout.open()), reading,
      parsing, converting));

  int64_t row = 0;
  const auto is_new = [&] {
    if (++row <= done) return false;
    done = row;
    return true;
  };
  const auto pass_bad_rows = [&] {
    const std::scoped_lock lock(bad->mutex);
    while (const auto entry = bad->cells_by_number.extract(layout.header_lines + row + 1)) {
      if (is_new() && entry.mapped() > 0) call_back(layout.take_bad_row, row, entry.mapped());
    }
  };
  while (const auto batch = checked(reader->Next())) {
    const auto column = std::static_pointer_cast<arrow::BinaryArray>(batch->column(0));
    for (int64_t i = 0; i < column->length(); ++i) {
      pass_bad_rows();
      if (is_new()) call_back(scan.take, column->GetView(i), 0.0);
    }
  }
  pass_bad_rows();
}

/// Arrow reads many blocks ahead, so they are large only for a file that needs it.
void scan_csv(const ParquetScan& scan, const CsvLayout& layout) {
  int64_t done = 0;
  for (int32_t block_size = 1 << 20;; block_size *= 4) {
    try {
      scan_csv_blocks(scan, layout, block_size, done);
      return;
    } catch (const std::runtime_error& error) {
      if (std::string_view(error.what()).find("straddl") == std::string_view::npos) throw;
      if (block_size >= layout.longest_row) {
        throw std::runtime_error("a row is over the limit of " + std::to_string(block_size >> 20) +
                                 " MiB, or a quote is never closed");
      }
    }
  }
}

}  // namespace

void meshtrain_scan_arrow(ParquetScan& scan) {
  noting_damage(scan.damage, [&] { scan_arrow(scan); });
}

void meshtrain_scan_csv(ParquetScan& scan, const CsvLayout& layout) {
  noting_damage(scan.damage, [&] { scan_csv(scan, layout); });
}

}  // namespace meshtrain::data
