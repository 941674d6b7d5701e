#include "report/compare/run_log.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "diagnostics/error.h"
#include "report/logger.h"

namespace meshtrain::report {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// Takes the numbers out of one line without building its object, which would take most of the
/// time.
class LineReader final : public Json::json_sax_t {
 public:
  std::optional<double> step;
  LoggedStep row;
  std::string not_a_number;  ///< the key that should have had one
  std::vector<std::pair<std::string, double>> numbers;

  bool key(std::string& name) override {
    field_ = depth_ == 1 ? field_named(name) : nullptr;
    if (depth_ == 1) key_ = name;
    return true;
  }
  bool null() override { return take(NAN); }
  bool number_integer(int64_t value) override { return take(static_cast<double>(value)); }
  bool number_unsigned(uint64_t value) override { return take(static_cast<double>(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return take(value); }
  bool boolean(bool /*value*/) override { return skip(0); }
  bool string(std::string& /*value*/) override { return skip(0); }
  bool binary(Json::binary_t& /*value*/) override { return skip(0); }
  bool start_object(size_t /*size*/) override { return skip(1); }
  bool start_array(size_t /*size*/) override { return depth_ > 0 && skip(1); }
  bool end_object() override { return skip(-1); }
  bool end_array() override { return skip(-1); }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  std::optional<double>* field_named(const std::string& name) {
    if (name == "step") return &step;
    if (name == "loss") return &row.loss;
    return name == "grad_norm" ? &row.grad_norm : nullptr;
  }
  bool take(double value) {
    if (depth_ == 1 && key_ != "step") numbers.emplace_back(key_, value);
    if (field_ != nullptr) *std::exchange(field_, nullptr) = value;
    return true;
  }
  bool skip(int deeper) {
    if (std::exchange(field_, nullptr) != nullptr) not_a_number = key_;
    depth_ += deeper;
    return true;
  }

  int depth_ = 0;
  std::optional<double>* field_ = nullptr;
  std::string key_;
};

/// Replaces Python's words for NaN and infinity, which JSON does not have, outside of strings.
std::string with_nulls(std::string_view line) {
  constexpr std::array<std::string_view, 3> kWords{"-Infinity", "Infinity", "NaN"};
  std::string json;
  json.reserve(line.size());
  for (bool in_string = false; !line.empty();) {
    const auto* word =
        in_string ? kWords.end() : std::ranges::find_if(kWords, [&](std::string_view one) {
          return line.starts_with(one);
        });
    if (word != kWords.end()) {
      json += "null";
      line.remove_prefix(word->size());
      continue;
    }
    if (line.front() == '"') in_string = !in_string;
    const std::string_view next = line.substr(0, line.front() == '\\' ? 2 : 1);
    json += next;
    line.remove_prefix(next.size());
  }
  return json;
}

/// Sorts the items, and keeps only the last one of each step.
template <class Item>
void sort_by_step(std::vector<Item>& items) {
  std::ranges::reverse(items);
  std::ranges::stable_sort(items, {}, &Item::step);
  items.erase(std::ranges::unique(items, {}, &Item::step).begin(), items.end());
}

void add_line(RunLog& run, LineReader& line, const std::function<std::string()>& place) {
  if (!line.not_a_number.empty())
    throw InputError(place(), ": \"", line.not_a_number, "\" must be a number");
  const double step = line.step.value_or(NAN);
  if (step != std::trunc(step) || std::abs(step) > 0x1p53) {
    if (!line.row.loss) return;
    throw InputError(place(), R"( has a "loss", so it needs a whole number as its "step")");
  }
  line.row.step = static_cast<int64_t>(step);
  if (line.row.loss) run.steps.push_back(line.row);
  for (const auto& [name, value] : line.numbers) run.series[name].push_back({line.row.step, value});
}

RunLog read_lines(const io::Path& file, const Log& log) {
  const std::string contents = io::read_text(file, int64_t{2} << 30, "a run's metrics");
  RunLog run;
  int64_t number = 0;
  for (std::string_view rest = contents; !rest.empty();) {
    const size_t end = std::min(rest.find('\n'), rest.size());
    const std::string line = with_nulls(rest.substr(0, end));
    const bool unfinished = end == rest.size();
    rest.remove_prefix(std::min(end + 1, rest.size()));
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const auto place = [&] { return concat(file.string(), ":", number); };
    LineReader reader;
    if (!Json::sax_parse(line, &reader)) {
      if (!unfinished || run.steps.empty()) throw InputError(place(), " is not a JSON object");
      log.warn(place(), " is cut short, and is left out");
      break;
    }
    add_line(run, reader, place);
  }
  sort_by_step(run.steps);
  for (auto& [name, series] : run.series) sort_by_step(series);
  return run;
}

std::string describe_stage(const data::Stage& stage) {
  std::vector<std::string> changes;
  if (stage.global_batch_size) changes.push_back(concat("global batch ", *stage.global_batch_size));
  for (const auto& [source, weight] : stage.weights)
    changes.push_back(concat(source, " at weight ", weight));
  return concat("a stage begins", changes.empty() ? "" : ", with ", join(changes));
}

}  // namespace

Series RunLog::values_of(const std::string& field) const {
  const auto found = series.find(field);
  return found == series.end() ? Series() : found->second;
}

std::optional<double> RunLog::last_of(const std::string& field) const {
  const auto found = series.find(field);
  return found == series.end() ? std::nullopt : std::optional(found->second.back().value);
}

int64_t RunLog::planned_steps() const {
  if (!config || !config->is_resolved) return 0;
  // A step whose batch is skipped has no line with a loss.
  data::StepRanges left_out = config->data.skip_batches;
  std::ranges::sort(left_out, std::greater(), &data::StepRange::last);
  const auto freq = config->get<int64_t>("metrics.log_freq");
  auto step = config->get<int64_t>("training.steps");
  for (const auto& [first, last] : left_out) {
    if (first <= step && step <= last) step = (first - 1) / freq * freq;
  }
  return step;
}

std::vector<Event> events_of(const RunLog& log) {
  std::vector<Event> events;
  for (const auto& [field, what] :
       {std::pair("spike", "a spike"), {"skipped", "the step is skipped"}}) {
    for (const Point& point : log.values_of(field)) {
      if (point.value > 0) events.push_back({point.step, what});
    }
  }
  for (const auto& stage : log.config ? log.config->data.stages : std::vector<data::Stage>()) {
    if (stage.from_step <= log.last_step())
      events.push_back({stage.from_step, describe_stage(stage), true});
  }
  std::ranges::stable_sort(events, {}, &Event::step);
  return events;
}

RunLog read_run(const io::Path& path, const Log& log) {
  const io::Path file = fs::is_directory(path) ? path / kMetricsFile : path;
  RunLog run = read_lines(file, log);
  run.name = path.string();
  const io::Path config = file.parent_path() / "config.toml";
  if (file.filename() == kMetricsFile && fs::exists(config)) {
    run.config_file = config;
    return run;
  }
  // Other trainers write null on the steps that do not validate.
  Series& losses = run.series["val_loss"];
  std::erase_if(losses, [](const Point& point) { return std::isnan(point.value); });
  if (losses.empty()) run.series.erase("val_loss");
  return run;
}

}  // namespace meshtrain::report
