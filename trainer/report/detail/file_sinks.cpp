#include "trainer/report/detail/file_sinks.h"

#include <sstream>

#include "io/json.h"
#include "trainer/report/tensorboard.h"

namespace meshtrain::trainer {
namespace {

io::File open_up_to(const io::Path& path, int64_t last_step) {
  std::string kept;
  if (last_step > 0 && std::filesystem::exists(path)) {
    std::istringstream lines(io::read_file(path));
    for (std::string line; std::getline(lines, line);) {
      // A line that a kill cut short does not parse.
      const io::Json row = io::parse_json_or_null(line);
      const bool has_step = row.is_object() && row.contains("step") && row["step"].is_number();
      if (has_step && row["step"] <= last_step) kept += line + "\n";
    }
  }
  io::replace_file(path, kept);
  return io::File::update(path);
}

class JsonLinesSink final : public MetricsSink {
 public:
  JsonLinesSink(const io::Path& file, int64_t last_step)
      : file_(open_up_to(file, last_step)), size_(file_.size()) {}

  void write(int64_t step, const MetricsRow& row) override {
    // In the row's order, which a JSON object would not keep.
    std::string line = "{\"step\":" + std::to_string(step);
    for (const auto& [name, value] : row) {
      line += "," + io::Json(name).dump() + ":";
      line += std::visit([](auto number) { return io::Json(number).dump(); }, value);
    }
    line += "}\n";
    file_.write(size_, line);
    size_ += std::ssize(line);
  }

 private:
  io::File file_;
  int64_t size_;
};

class TensorBoardSink final : public MetricsSink {
 public:
  TensorBoardSink(const io::Path& folder, int64_t last_step) : writer_(folder, last_step + 1) {}

  void write(int64_t step, const MetricsRow& row) override {
    std::vector<std::pair<std::string, double>> scalars;
    for (const auto& [name, value] : row) {
      scalars.emplace_back(
          name, std::visit([](auto number) { return static_cast<double>(number); }, value));
    }
    writer_.write(step, scalars);
  }

 private:
  TensorBoardWriter writer_;
};

}  // namespace

std::unique_ptr<MetricsSink> json_lines_sink(const io::Path& file, int64_t last_step) {
  return std::make_unique<JsonLinesSink>(file, last_step);
}

std::unique_ptr<MetricsSink> tensorboard_sink(const io::Path& folder, int64_t last_step) {
  return std::make_unique<TensorBoardSink>(folder, last_step);
}

}  // namespace meshtrain::trainer
