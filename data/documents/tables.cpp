// Reads the formats that have columns, through the module that links Arrow.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>

#include "data/documents/byte_stream.h"
#include "data/documents/formats.h"
#include "data/documents/parquet_module.h"
#include "data/utf8.h"
#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

/// Hands one column of a file to a sink, and explains what went wrong.
class TableReader {
 public:
  TableReader(const io::Path& path, const char* format, DocumentSink& sink)
      : scan{.path = path.string(), .column = sink.options().text_field},
        format_(format),
        sink_(&sink) {
    const auto size = static_cast<double>(io::File::open(path).size());
    const auto to_sink = [this, size](const auto& cell, double share_done) {
      ++row;
      if (cell) {
        add(*cell);
      } else {
        reject(concat("the field \"", scan.column, "\" is null"));
      }
      if (share_done > 0) sink_->report_position(static_cast<int64_t>(share_done * size));
    };
    scan.take = to_sink;
    if (sink.options().ids_below > 0) scan.take_ids = to_sink;
  }
  TableReader(const TableReader&) = delete;
  TableReader& operator=(const TableReader&) = delete;

  template <class Function>
  Function* load(const char* name) const {
    return reinterpret_cast<Function*>(load_table_function(name, scan.path, format_));
  }

  void read_with(const char* function) {
    load<void(ParquetScan&)>(function)(scan);
    check();
  }

  void reject(const std::string& fault) const {
    sink_->reject(concat(scan.path, ", row ", row, ": ", fault));
  }

  void check() const {
    if (!scan.damage.empty()) {
      throw InputError(scan.path, " is cut short, damaged or not ", format_,
                       row > 0 ? concat(" after row ", row) : "", ": ",
                       scan.damage.substr(0, scan.damage.find('\n')));
    }
    if (std::ranges::count(scan.take_ids ? scan.id_columns : scan.text_columns, scan.column) > 0)
      return;
    std::vector<std::string> columns = scan.text_columns;
    columns.insert(columns.end(), scan.id_columns.begin(), scan.id_columns.end());
    throw InputError(scan.path, " has no column of ", scan.take_ids ? "token ids" : "strings",
                     " named \"", scan.column, "\". ", text_field_advice(columns));
  }

  ParquetScan scan;
  int64_t row = 0;

 private:
  void add(std::string_view text) {
    size_t word_length = 0;
    std::string fault = text.size() > kLargestRecord
                            ? too_large()
                            : fault_of_words(text, sink_->options(), word_length);
    if (fault.empty() && valid_utf8_length(text) < text.size()) fault = "the text is not UTF-8";
    fault.empty() ? sink_->add(text) : reject(fault);
  }

  void add(std::span<const int64_t> ids) {
    const std::string fault = fault_of_ids(ids, sink_->options());
    fault.empty() ? sink_->add_ids(ids) : reject(fault);
  }

  const char* format_;
  DocumentSink* sink_;
};

std::vector<std::string> header_cells(std::string_view header, char delimiter) {
  std::vector<std::string> cells(1);
  bool in_quotes = false;
  for (const char letter : header) {
    if (letter == '"') {
      in_quotes = !in_quotes;
    } else if (letter == delimiter && !in_quotes) {
      cells.emplace_back();
    } else if (letter != ' ' || !cells.back().empty()) {
      cells.back() += letter;
    }
  }
  for (std::string& cell : cells) cell.erase(cell.find_last_not_of(' ') + 1);
  return cells;
}

/// The header shows the delimiter: it is the one that cuts the wanted column's name out. Sets the
/// scan's `text_columns`.
CsvLayout read_header(const io::Path& path, ParquetScan& scan) {
  std::string start;
  ByteStream(path).fill(start, size_t{1} << 20);
  io::refuse_utf16(start, path.string());
  CsvLayout layout{.header_lines = 0, .longest_row = kLargestRecord};
  std::string_view header;
  // Excel may write a line such as "sep=;" first.
  for (std::string_view rest = io::without_byte_order_mark(start);
       !rest.empty() && (header.empty() || header.starts_with("sep=")); ++layout.header_lines) {
    header = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(header.size());
    rest.remove_prefix(std::min<size_t>(rest.size(), rest.starts_with("\r\n") ? 2 : 1));
  }
  for (const char delimiter : {',', '\t', ';', '|'}) {
    std::vector<std::string> cells = header_cells(header, delimiter);
    auto wanted = std::ranges::find(cells, scan.column);
    if (wanted == cells.end()) wanted = std::ranges::find(cells, lowercase(scan.column), lowercase);
    if (wanted == cells.end()) {
      if (cells.size() > scan.text_columns.size()) scan.text_columns = cells;
      continue;
    }
    // A file of one column may have commas in its text that no quotes protect.
    layout.delimiter = cells.size() == 1 ? '\x1F' : delimiter;
    layout.columns = static_cast<int>(cells.size());
    layout.wanted = static_cast<int>(wanted - cells.begin());
    scan.text_columns = {scan.column};
    break;
  }
  return layout;
}

// Neither of these is UTF-8, so no document has them.

/// Arrow 25 loses track of quotes after a zero byte, so it is given this in place of one.
constexpr std::string_view kZeroByte = "\xC0\x80";
/// Arrow accepts a quote that is never closed. It then swallows a last row of these, too.
constexpr std::string_view kLastCell = "\xC0\x81";

CsvLayout::Read csv_bytes(const io::Path& path, const CsvLayout& layout,
                          const std::shared_ptr<std::atomic<int64_t>>& position) {
  const std::string last_row =
      "\n" + join(std::vector(layout.columns, kLastCell), std::string(1, layout.delimiter));
  return [position, last_row, has_more = true,
          stream = std::make_shared<ByteStream>(path)](size_t size) mutable {
    std::string bytes;
    if (!has_more) return bytes;
    has_more = stream->fill(bytes, size);
    *position = stream->position();
    return replaced(bytes, std::string(1, '\0'), kZeroByte) + (has_more ? "" : last_row);
  };
}

}  // namespace

void* load_table_function(const char* name, const std::string& file, const char* format) {
  void* module = ::dlopen("libmeshtrain_parquet.so", RTLD_NOW | RTLD_LOCAL);
  if (void* function = module == nullptr ? nullptr : ::dlsym(module, name)) return function;
  throw InputError(file, " is ", format, ", which this build cannot read (", ::dlerror(),
                   "). Build with Apache Arrow, as `make` does where it finds conda, or convert "
                   "the file to JSON Lines");
}

void read_parquet(const io::Path& path, DocumentSink& sink) {
  TableReader(path, "Parquet", sink).read_with("meshtrain_scan_parquet");
}

void read_arrow(const io::Path& path, DocumentSink& sink) {
  TableReader(path, "Arrow", sink).read_with("meshtrain_scan_arrow");
}

void read_csv(const io::Path& path, DocumentSink& sink) {
  TableReader table(path, "CSV", sink);
  CsvLayout layout = read_header(path, table.scan);
  table.check();
  const auto position = std::make_shared<std::atomic<int64_t>>();
  layout.open = [&] { return csv_bytes(path, layout, position); };
  layout.take_bad_row = [&](int64_t row, int cells) {
    table.row = row;
    table.reject(
        concat("it has ", counted(cells, "cell"), ", but the header has ", layout.columns));
  };
  bool has_ended = false;
  table.scan.take = [&, take = table.scan.take](std::optional<std::string_view> cell, double) {
    const std::string_view text = cell.value_or("");
    has_ended = text == kLastCell;
    if (!text.ends_with(kLastCell)) take(replaced(text, kZeroByte, std::string(1, '\0')), 0);
    sink.report_position(*position);
  };
  table.load<decltype(meshtrain_scan_csv)>("meshtrain_scan_csv")(table.scan, layout);
  if (!has_ended && table.scan.damage.empty()) table.scan.damage = "a quote is never closed";
  table.check();
}

}  // namespace meshtrain::data
