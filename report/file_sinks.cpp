#include "report/file_sinks.h"

#include <algorithm>
#include <functional>

#include "io/json.h"

namespace meshtrain::report {
namespace {

double step_of(const io::Json& row) { return row.at("step"); }

/// Visits each line of metrics with its fields. A long run's file is large, so it is read in
/// blocks.
void for_each_line(const io::Path& path,
                   const std::function<void(const io::Json&, std::string_view)>& visit) {
  constexpr int64_t kBlockBytes = int64_t{1} << 20;
  if (!std::filesystem::exists(path)) return;
  const io::File file = io::File::open(path);
  const int64_t size = file.size();
  std::string pending;
  for (int64_t offset = 0; offset < size; offset += kBlockBytes) {
    const size_t searched = pending.size();
    pending += file.read(offset, std::min(kBlockBytes, size - offset));
    if (offset + kBlockBytes >= size) pending += '\n';
    size_t begin = 0;
    for (size_t end = pending.find('\n', searched); end != std::string::npos;
         end = pending.find('\n', begin)) {
      const std::string_view line = std::string_view(pending).substr(begin, end + 1 - begin);
      begin = end + 1;
      // A line that a kill cut short does not parse.
      const io::Json row = io::parse_json_or_null(line);
      if (row.is_object() && row.contains("step") && row["step"].is_number()) visit(row, line);
    }
    pending.erase(0, begin);
  }
}

class JsonLinesSink final : public Sink {
 public:
  explicit JsonLinesSink(const io::Path& file)
      : file_(io::File::update(file)), size_(file_.size()) {}

  void write(int64_t step, const Row& row) override {
    // The fields are written one by one, since a JSON object would not keep their order.
    std::string line = "{\"step\":" + std::to_string(step);
    for (const auto& [name, value] : row) {
      line += "," + io::Json(name).dump() + ":";
      line += std::visit(
          [](const auto& held) {
            // A host's name need not be UTF-8.
            return io::Json(held).dump(-1, ' ', false, io::Json::error_handler_t::replace);
          },
          value);
    }
    line += "}\n";
    file_.write(size_, line);
    size_ += std::ssize(line);
  }

 private:
  io::File file_;
  int64_t size_;
};

}  // namespace

void copy_lines_up_to(int64_t last_step, const io::Path& from, const io::Path& to) {
  io::with_retries([&] {
    io::PendingFile copy(to);
    for_each_line(from, [&](const io::Json& row, std::string_view line) {
      if (step_of(row) <= static_cast<double>(last_step)) copy.append(line);
    });
    copy.commit();
  });
}

bool has_lines_after(const io::Path& file, int64_t step) {
  bool found = false;
  for_each_line(file, [&](const io::Json& row, std::string_view) {
    found = found || step_of(row) > static_cast<double>(step);
  });
  return found;
}

int64_t last_step_since(const io::Path& file, double timestamp) {
  double last = 0;
  for_each_line(file, [&](const io::Json& row, std::string_view) {
    const auto written = row.find(kTimestampField);
    if (written != row.end() && written->is_number() && written->get<double>() >= timestamp)
      last = std::max(last, step_of(row));
  });
  return static_cast<int64_t>(std::min(last, 0x1p53));
}

std::unique_ptr<Sink> json_lines_sink(const io::Path& file, int64_t last_step) {
  copy_lines_up_to(last_step > 0 ? last_step : -1, file, file);
  return std::make_unique<JsonLinesSink>(file);
}

}  // namespace meshtrain::report
