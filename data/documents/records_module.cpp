// The part of the Parquet module that turns a small table's rows into JSON.

#include <arrow/api.h>
#include <arrow/csv/reader.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <parquet/arrow/reader.h>

#include <nlohmann/json.hpp>

#include "data/documents/detail/arrow_errors.h"
#include "data/documents/detail/scan_errors.h"
#include "data/documents/parquet_module.h"

namespace meshtrain::data {
namespace {

using Input = std::shared_ptr<arrow::io::BufferReader>;

/// What is neither text, a whole number, a list nor a struct becomes null.
nlohmann::json json_of(const arrow::Scalar& cell) {
  if (!cell.is_valid) return nullptr;
  if (const auto* text = dynamic_cast<const arrow::BaseBinaryScalar*>(&cell)) return text->view();
  if (const auto* coded = dynamic_cast<const arrow::DictionaryScalar*>(&cell))
    return json_of(*checked(coded->GetEncodedValue()));
  if (arrow::is_integer(cell.type->id())) return nlohmann::json::parse(cell.ToString());
  nlohmann::json result;
  if (const auto* list = dynamic_cast<const arrow::BaseListScalar*>(&cell)) {
    result = nlohmann::json::array();
    for (int64_t i = 0; i < list->value->length(); ++i)
      result.push_back(json_of(*checked(list->value->GetScalar(i))));
  } else if (const auto* fields = dynamic_cast<const arrow::StructScalar*>(&cell)) {
    for (int i = 0; i < cell.type->num_fields(); ++i)
      result[cell.type->field(i)->name()] = json_of(*fields->value.at(i));
  }
  return result;
}

void add_rows(const arrow::RecordBatch& batch, RecordScan& scan) {
  check(batch.ValidateFull());
  const auto rows = checked(batch.ToStructArray());
  for (int64_t row = 0; row < rows->length(); ++row)
    scan.records.push_back(json_of(*checked(rows->GetScalar(row))).dump());
}

void add_all(arrow::RecordBatchReader& reader, RecordScan& scan) {
  while (const auto batch = checked(reader.Next())) add_rows(*batch, scan);
}

void scan_parquet_records(const Input& input, RecordScan& scan) {
  parquet::arrow::FileReaderBuilder builder;
  check(builder.Open(input));
  const auto file = checked(builder.Build());
  for (int group = 0; group < file->num_row_groups(); ++group) {
    std::shared_ptr<arrow::Table> table;
    check(file->RowGroup(group)->ReadTable(&table));
    arrow::TableBatchReader batches(*table);
    add_all(batches, scan);
  }
}

void scan_arrow_records(const Input& input, RecordScan& scan) {
  if (!scan.bytes.starts_with("ARROW1")) {
    add_all(*checked(arrow::ipc::RecordBatchStreamReader::Open(input)), scan);
    return;
  }
  const auto file = checked(arrow::ipc::RecordBatchFileReader::Open(input));
  for (int i = 0; i < file->num_record_batches(); ++i)
    add_rows(*checked(file->ReadRecordBatch(i)), scan);
}

void scan_csv_records(const Input& input, RecordScan& scan) {
  arrow::csv::ReadOptions reading;
  reading.use_threads = false;
  reading.autogenerate_column_names = true;
  arrow::csv::ParseOptions parsing;
  parsing.newlines_in_values = true;
  // A choice such as 1.50 must stay as it is written.
  arrow::csv::ConvertOptions converting;
  constexpr int kMostColumns = 32;
  for (int i = 0; i < kMostColumns; ++i)
    converting.column_types[std::string("f").append(std::to_string(i))] = arrow::utf8();
  const auto reader = checked(arrow::csv::TableReader::Make(arrow::io::default_io_context(), input,
                                                            reading, parsing, converting));
  const auto table = checked(reader->Read());
  arrow::TableBatchReader batches(*table);
  add_all(batches, scan);
}

}  // namespace

void meshtrain_scan_records(RecordScan& scan) {
  noting_damage(scan.damage, [&] {
    const auto input = std::make_shared<arrow::io::BufferReader>(
        arrow::Buffer::FromString(std::string(scan.bytes)));
    if (scan.format == RecordScan::Format::kParquet) scan_parquet_records(input, scan);
    if (scan.format == RecordScan::Format::kArrow) scan_arrow_records(input, scan);
    if (scan.format == RecordScan::Format::kCsv) scan_csv_records(input, scan);
  });
}

}  // namespace meshtrain::data
