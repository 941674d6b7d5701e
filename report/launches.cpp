#include "report/launches.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "diagnostics/stamp.h"
#include "io/json.h"
#include "report/file_sinks.h"
#include "report/logger.h"

namespace meshtrain::report {
namespace {

using LaunchJson = nlohmann::ordered_json;

// These two are in the order of their enums.
constexpr std::array kStartNames{"seed",     "resume",  "rollback",
                                 "continue", "weights", "hugging_face"};
constexpr std::array kEndingNames{"open", "finished", "stopped", "failed", "killed"};

template <class Enum, size_t kCount>
Enum enum_named(const std::array<const char*, kCount>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw Error("\"", name, "\" is unknown");
  return static_cast<Enum>(found - names.begin());
}

LaunchJson text_or_null(const std::string& text) {
  return text.empty() ? LaunchJson() : LaunchJson(text);
}

std::string text_at(const io::Json& object, const char* key) {
  return object.contains(key) && !object.at(key).is_null() ? object.at(key).get<std::string>() : "";
}

/// The limit keeps sums of steps from overflowing, and lets a count of ranks be an `int`.
int64_t count_at(const io::Json& object, const char* key, int64_t most = int64_t{1} << 62) {
  const int64_t count = io::whole_number(object.at(key));
  if (count < 0 || count > most) throw Error(key, " is impossible");
  return count;
}

LaunchJson hashed_data_as_json(const std::vector<HashedData>& all, const char* size_key) {
  LaunchJson list = LaunchJson::array();
  for (const HashedData& data : all) {
    list.push_back(
        {{"name", data.name}, {"path", data.path}, {size_key, data.size}, {"hash", data.hash}});
    if (data.weight) list.back()["weight"] = *data.weight;
  }
  return list;
}

std::vector<HashedData> hashed_data_in(const io::Json& list, const char* size_key) {
  std::vector<HashedData> all;
  for (const io::Json& data : list) {
    all.push_back({.name = text_at(data, "name"),
                   .path = text_at(data, "path"),
                   .size = count_at(data, size_key),
                   .hash = text_at(data, "hash")});
    if (data.contains("weight")) all.back().weight = data.at("weight").get<double>();
  }
  return all;
}

/// A path need not be UTF-8, and that must not cost the launch.
std::string as_launch_line(const LaunchJson& json) {
  return json.dump(-1, ' ', false, LaunchJson::error_handler_t::replace);
}

std::string line_of_open_launch(const Launch& launch) {
  const LaunchSite& site = launch.site;
  LaunchJson json{{"time", utc_time(launch.timestamp)},
                  {"timestamp", launch.timestamp},
                  {"from_step", launch.from_step},
                  {"last_step", nullptr},
                  {"ending", kEndingNames.front()},
                  {"start",
                   {{"kind", kStartNames.at(static_cast<size_t>(launch.start.kind))},
                    {"path", text_or_null(launch.start.path)},
                    {"hash", text_or_null(launch.start.hash)}}},
                  {"build",
                   {{"version", site.build.version},
                    {"commit", text_or_null(site.build.commit)},
                    {"libtorch", site.build.libtorch},
                    {"instruction_set", site.build.instruction_set},
                    {"gpu", text_or_null(site.build.gpu)}}},
                  {"command", site.command},
                  {"directory", site.directory},
                  {"hosts", site.hosts},
                  {"ranks", site.ranks},
                  {"threads", site.threads},
                  {"data",
                   {{"training", hashed_data_as_json(launch.data.training, "tokens")},
                    {"validation", hashed_data_as_json(launch.data.validation, "tokens")},
                    {"tasks", hashed_data_as_json(launch.data.tasks, "questions")}}}};
  if (launch.repeats)
    json["repeats"] = {{"run", launch.repeats->run}, {"timestamp", launch.repeats->timestamp}};
  json["config"] = launch.config;
  if (!launch.earlier_config.empty()) json["earlier_config"] = launch.earlier_config;
  return as_launch_line(json);
}

LaunchSite launch_site_in(const io::Json& json) {
  constexpr int64_t kMostRanks = int64_t{1} << 30;
  const io::Json& build = json.at("build");
  return {.command = json.at("command").get<std::vector<std::string>>(),
          .directory = text_at(json, "directory"),
          .build = {.version = text_at(build, "version"),
                    .commit = text_at(build, "commit"),
                    .libtorch = text_at(build, "libtorch"),
                    .instruction_set = text_at(build, "instruction_set"),
                    .gpu = text_at(build, "gpu")},
          .hosts = json.at("hosts").get<std::vector<std::string>>(),
          .ranks = std::max<int64_t>(1, count_at(json, "ranks", kMostRanks)),
          .threads = count_at(json, "threads")};
}

Launch launch_in(const io::Json& json) {
  const io::Json& start = json.at("start");
  const io::Json& data = json.at("data");
  Launch launch{
      .timestamp = json.at("timestamp").get<double>(),
      .from_step = count_at(json, "from_step"),
      .ending = enum_named<Launch::Ending>(kEndingNames, text_at(json, "ending")),
      .site = launch_site_in(json),
      .start = {.kind = enum_named<LaunchStart::Kind>(kStartNames, text_at(start, "kind")),
                .path = text_at(start, "path"),
                .hash = text_at(start, "hash")},
      .data = {.training = hashed_data_in(data.at("training"), "tokens"),
               .validation = hashed_data_in(data.at("validation"), "tokens"),
               .tasks = hashed_data_in(data.at("tasks"), "questions")},
      .config = json.at("config").get<std::string>(),
      .earlier_config = text_at(json, "earlier_config")};
  const bool is_open = launch.ending == Launch::Ending::kOpen;
  launch.last_step = std::max(launch.from_step, is_open ? 0 : count_at(json, "last_step"));
  if (json.contains("repeats")) {
    const io::Json& original = json.at("repeats");
    launch.repeats = {.run = text_at(original, "run"),
                      .timestamp = original.at("timestamp").get<double>()};
  }
  return launch;
}

std::optional<Launch> launch_if_readable(const std::string& line) {
  try {
    return launch_in(io::parse_json(line));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

/// Makes the spans end at the step that `launch` has resumed from.
void cut_spans_for(const Launch& launch, std::vector<LaunchSpan>& spans) {
  const int64_t step = launch.from_step;
  while (spans.size() > 1 && spans.back().from_step >= step) spans.pop_back();
  if (!spans.empty() && spans.back().from_step > step) spans.clear();
  if (!spans.empty() && spans.back().last_step >= step) {
    spans.back().last_step = step;
    return;
  }
  spans.push_back({.from_step = spans.empty() ? 0 : spans.back().last_step,
                   .last_step = step,
                   .launch = nullptr,
                   .config = launch.earlier_config});
}

}  // namespace

std::string Build::describe() const {
  return concat("meshtrain ", version, commit.empty() ? "" : " (" + commit + ")", ", LibTorch ",
                libtorch, ", ", gpu.empty() ? instruction_set : gpu);
}

std::string contents_of(const std::vector<HashedData>& data, const char* unit) {
  std::vector<std::string> parts;
  parts.reserve(data.size());
  for (const HashedData& one : data) {
    parts.push_back(concat(counted(one.size, unit), " #", one.hash,
                           one.weight ? " at weight " + exact(*one.weight) : ""));
  }
  return join(parts, " + ");
}

LaunchLog::LaunchLog(io::Path file, const io::Path& metrics) : file_(std::move(file)) {
  if (!io::path_exists(file_)) return;
  std::istringstream lines(io::read_file(file_, int64_t{2} << 30, "a run's launches"));
  for (std::string text; std::getline(lines, text);) {
    std::optional<Launch> launch = launch_if_readable(text);
    const bool is_cut_short = !launch && lines.eof();
    if (is_cut_short || text.find_first_not_of(" \t\r") == std::string::npos) continue;
    lines_.push_back({.text = text, .launch = std::move(launch)});
  }
  // Until a launch has cut the metrics back, they end with lines of the launch before.
  if (Launch* open = open_launch())
    open->last_step = std::max(open->from_step, last_step_since(metrics, open->timestamp));
}

LaunchLog LaunchLog::of_run(const io::Path& folder) {
  return {folder / kLaunchesFile, folder / kMetricsFile};
}

std::vector<LaunchSpan> LaunchLog::spans() const {
  std::vector<LaunchSpan> spans;
  for (const Line& line : lines_) {
    // The launch of a line that cannot be read may have trained any of the steps again.
    if (!line.launch || !line.launch->start.resumes()) spans.clear();
    if (!line.launch) continue;
    const Launch& launch = *line.launch;
    if (launch.start.resumes()) cut_spans_for(launch, spans);
    if (launch.start.resumes() && launch.last_step == launch.from_step) continue;
    spans.push_back({.from_step = launch.from_step,
                     .last_step = launch.last_step,
                     .launch = &launch,
                     .config = launch.config});
  }
  return spans;
}

const Launch* LaunchLog::launch_of(int64_t step) const {
  for (const LaunchSpan& span : spans()) {
    if (span.from_step <= step && step <= span.last_step) return span.launch;
  }
  return nullptr;
}

void LaunchLog::append(const Launch& launch) {
  Launch added = launch;
  // A launch may have saved steps after the last that it logged.
  if (const Launch* killed = open_launch()) {
    close_last_line(Launch::Ending::kKilled,
                    std::max(killed->last_step, launch.start.resumes() ? launch.from_step : 0));
  }
  if (launch_of(launch.from_step) != nullptr) added.earlier_config.clear();
  added.last_step = added.from_step;
  added.ending = Launch::Ending::kOpen;
  lines_.push_back({.text = line_of_open_launch(added), .launch = added});
  write();
}

void LaunchLog::end(Launch::Ending ending, int64_t last_step) {
  if (open_launch() == nullptr) return;
  close_last_line(ending, last_step);
  write();
}

Launch* LaunchLog::open_launch() {
  if (lines_.empty()) return nullptr;
  std::optional<Launch>& last = lines_.back().launch;
  return last && last->ending == Launch::Ending::kOpen ? &*last : nullptr;
}

void LaunchLog::close_last_line(Launch::Ending ending, int64_t last_step) {
  Line& line = lines_.back();
  LaunchJson json = LaunchJson::parse(line.text);
  json["last_step"] = last_step;
  json["ending"] = kEndingNames.at(static_cast<size_t>(ending));
  line.text = as_launch_line(json);
  line.launch = launch_if_readable(line.text);
}

void LaunchLog::write() const {
  std::string text;
  for (const Line& line : lines_) text += line.text + "\n";
  io::replace_file(file_, text);
}

}  // namespace meshtrain::report
