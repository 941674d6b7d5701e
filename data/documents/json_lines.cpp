#include <simdjson.h>

#include <optional>

#include "data/documents/byte_stream.h"
#include "data/documents/formats.h"
#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

namespace json = simdjson::ondemand;

constexpr std::string_view kBlank = " \t\r";

/// Extracts the text field from a JSON line. Other fields are skipped unparsed, so a non-standard
/// value in one, such as Python's NaN, does no harm.
class RecordParser {
 public:
  explicit RecordParser(std::string field) : field_(std::move(field)) {}

  /// Returns the line's text field, valid until the next call. Throws InputError for a bad line.
  std::string_view text_of(std::string_view line) {
    padded_.reserve(line.size() + simdjson::SIMDJSON_PADDING);
    padded_ = line;
    try {
      if (const auto text = find_text()) return *text;
      throw InputError("the record has no field \"", field_, "\". ", text_field_advice(fields()));
    } catch (const simdjson::simdjson_error& error) {
      if (error.error() == simdjson::UTF8_ERROR) throw InputError("the line is not UTF-8");
      if (error.error() == simdjson::STRING_ERROR) {
        throw InputError("a string has a bad escape, or half of a surrogate pair");
      }
      throw InputError("the line is not one whole JSON object. It may be cut short");
    }
  }

 private:
  json::document parse() {
    return parser_.iterate(padded_.data(), padded_.size(), padded_.capacity()).value();
  }

  std::optional<std::string_view> find_text() {
    std::optional<std::string_view> text;
    json::document record = parse();
    for (json::field field : record.get_object()) {
      if (std::string_view(field.unescaped_key()) != field_) continue;
      if (json::json_type(field.value().type()) != json::json_type::string) {
        throw InputError("the field \"", field_, "\" is not a string");
      }
      text = std::string_view(field.value().get_string());
    }
    if (record.current_location().error() != simdjson::OUT_OF_BOUNDS) {
      throw InputError("the line goes on after its JSON object");
    }
    return text;
  }

  std::vector<std::string> fields() {
    std::vector<std::string> names;
    json::document record = parse();
    for (json::field field : record.get_object()) {
      names.emplace_back(std::string_view(field.unescaped_key()));
    }
    return names;
  }

  std::string field_;
  std::string padded_;
  json::parser parser_;
};

class Lines {
 public:
  explicit Lines(const io::Path& path) : stream_(path) {}

  /// Returns the next line, or nullopt at the end. A line longer than `kLargestRecord` may be
  /// truncated, but stays over that limit so that the caller can tell.
  std::optional<std::string_view> next() {
    while (in_long_line_) take_line();
    return take_line();
  }
  [[nodiscard]] int64_t position() const { return stream_.position(); }

 private:
  std::optional<std::string_view> take_line() {
    constexpr size_t kChunkBytes = size_t{1} << 18;
    size_t end = buffer_.find('\n', begin_);
    while (end == std::string::npos && has_more_ && buffer_.size() - begin_ <= kLargestRecord) {
      buffer_.erase(0, std::exchange(begin_, 0));
      const size_t searched = buffer_.size();
      has_more_ = stream_.fill(buffer_, searched + kChunkBytes);
      end = buffer_.find('\n', searched);
    }
    in_long_line_ = end == std::string::npos && has_more_;
    if (begin_ == buffer_.size()) return std::nullopt;
    const std::string_view line = std::string_view(buffer_).substr(begin_, end - begin_);
    begin_ = end == std::string::npos ? buffer_.size() : end + 1;
    return line;
  }

  ByteStream stream_;
  std::string buffer_;
  size_t begin_ = 0;
  bool has_more_ = true;
  bool in_long_line_ = false;
};

/// Rejects UTF-16, a JSON array or pretty-printed JSON outright. Skipping its lines as bad
/// documents would leave only fragments of the file, or nothing.
void refuse_other_json(std::string_view first_line, const io::Path& path, int64_t number) {
  io::refuse_utf16(first_line, path.string());
  const bool lone_brace = first_line.starts_with('{') &&
                          first_line.find_first_not_of(kBlank, 1) == std::string_view::npos;
  if (!lone_brace && !first_line.starts_with('[')) return;
  throw InputError(
      path.string(), ", line ", number,
      ": this is JSON, but not JSON Lines, which has one object on each line. `jq -c '",
      lone_brace ? "." : ".[]", "'` converts it");
}

}  // namespace

void read_json_lines(const io::Path& path, DocumentSink& sink) {
  RecordParser parser(sink.options().text_field);
  Lines lines(path);
  int64_t number = 0;
  bool first = true;
  while (const auto whole = lines.next()) {
    ++number;
    // Concatenated files keep their byte order marks, so any line may start with one.
    std::string_view line = io::without_byte_order_mark(*whole);
    line.remove_prefix(std::min(line.size(), line.find_first_not_of(kBlank)));
    if (line.empty()) continue;
    if (std::exchange(first, false)) refuse_other_json(line, path, number);
    std::string_view text;
    try {
      if (whole->size() > kLargestRecord) throw InputError(too_large());
      text = parser.text_of(line);
    } catch (const InputError& fault) {
      sink.reject(concat(path.string(), ", line ", number, ": ", fault.what()));
      continue;
    }
    sink.add(text);
    sink.report_position(lines.position());
  }
}

bool starts_as_json_lines(std::string_view text, const std::string& text_field) {
  text = io::without_byte_order_mark(text);
  const size_t begin = text.find_first_not_of(" \t\r\n");
  if (begin == std::string_view::npos || text[begin] != '{') return false;
  try {
    RecordParser(text_field).text_of(text.substr(begin, text.find('\n', begin) - begin));
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace meshtrain::data
