#include "trainer/trace_file.h"

#include <cmath>
#include <map>

#include "device/span.h"
#include "io/json.h"
#include "parallel/comm/flight.h"

namespace meshtrain::trainer {
namespace {

using parallel::Flight;

/// Rewrites the events of one of Kineto's files for the joined file.
class PartBuilder {
 public:
  PartBuilder(int rank, std::chrono::nanoseconds shift)
      : process_(rank + 1), shift_(shift) {  // Viewers take process 0 for the idle one.
    add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", concat("rank ", rank)}}}}, true);
    add({{"ph", "M"}, {"name", "process_sort_index"}, {"args", {{"sort_index", rank}}}}, true);
  }

  /// Kineto's own markers are on processes with a name or a negative number, and are left out.
  void add_work(io::Json event) {
    if (!event.at("pid").is_number_unsigned()) return;
    const auto number = (process_ * kTracksOfRank) + std::ssize(tracks_);
    event["tid"] = tracks_.try_emplace(track_of(event), number).first->second;
    const double nanoseconds = std::round(event.at("ts").get<double>() * 1e3);
    event["ts"] = (nanoseconds + static_cast<double>(shift_.count())) / 1e3;
    // An arrow joins the events that have one id, whichever process they are in.
    if (event.contains("id")) event["id"] = event["id"].get<int64_t>() + (process_ << 32);
    const bool is_ours = take_category(event);
    if (is_ours) note_flight(event);
    if (event.value("cat", "") == "kernel") has_gpu_kernels_ = true;
    add(std::move(event), is_ours);
  }

  /// Call it after the last `add_work`, since only the tracks that have work are kept.
  void add_track_name(io::Json event) {
    const auto track = tracks_.find(track_of(event));
    if (track == tracks_.end()) return;
    event["tid"] = track->second;
    event.erase("ts");
    add(std::move(event), true);
  }

  TracePart finish(int64_t most_bytes) && {
    const bool is_outline = std::ssize(outline_) + std::ssize(rest_) > most_bytes;
    if (!is_outline) outline_ += rest_;
    return {.events = outline_.substr(kSeparator.size()),
            .is_outline = is_outline,
            .has_gpu_kernels = has_gpu_kernels_};
  }

 private:
  static constexpr int64_t kTracksOfRank = 1 << 12;
  static constexpr std::string_view kSeparator = ",\n";

  /// A thread of the host, or a stream of a GPU.
  static std::string track_of(const io::Json& event) {
    return event.at("pid").dump() + "/" + event.at("tid").dump();
  }

  /// Kineto has one category for all spans, so ours come as a detail. Returns whether there is one.
  static bool take_category(io::Json& event) {
    if (!event.contains("args") || !event["args"].contains(device::Span::kCategory)) return false;
    event["cat"] = event["args"][device::Span::kCategory];
    event["args"].erase(device::Span::kCategory);
    return true;
  }

  /// Adds an asynchronous slice from the start of a collective's launch to the end of its wait.
  void note_flight(const io::Json& event) {
    const int64_t number = event.at("args").value(Flight::kNumber, int64_t{0});
    if (number == 0) return;
    const auto [other, is_first] = halves_.try_emplace(number, event);
    if (is_first) return;
    const bool is_launch = event.at("cat") == Flight::kLaunch;
    const io::Json& wait = is_launch ? other->second : event;
    io::Json slice = is_launch ? event : other->second;
    slice.erase("dur");
    slice.update({{"ph", "b"}, {"cat", "collective"}, {"id2", {{"local", concat(number)}}}});
    add(slice, true);
    slice.erase("args");
    slice.update({{"ph", "e"}, {"ts", wait.at("ts").get<double>() + wait.at("dur").get<double>()}});
    add(std::move(slice), true);
    halves_.erase(other);
  }

  void add(io::Json event, bool in_outline) {
    event["pid"] = process_;
    (in_outline ? outline_ : rest_).append(kSeparator).append(event.dump());
  }

  int64_t process_;
  std::chrono::nanoseconds shift_;
  std::map<std::string, int64_t> tracks_;
  std::map<int64_t, io::Json> halves_;  ///< the launch or the wait of each flight that lacks one
  std::string outline_;
  std::string rest_;
  bool has_gpu_kernels_ = false;
};

}  // namespace

TracePart trace_part(std::string_view kineto_json, const TracePlacement& placement) {
  io::Json document = io::parse_json(kineto_json);
  const std::chrono::nanoseconds base(document.at("baseTimeNanoseconds").get<int64_t>());
  PartBuilder part(placement.rank, base - placement.origin);
  std::vector<io::Json> track_names;
  for (io::Json& event : document.at("traceEvents")) {
    if (event.at("ph") != "M") {
      part.add_work(std::move(event));
    } else if (event.at("name") == "thread_name") {
      track_names.push_back(std::move(event));
    }
  }
  for (io::Json& event : track_names) part.add_track_name(std::move(event));
  return std::move(part).finish(placement.most_bytes);
}

void write_trace(const io::Path& file, const std::vector<std::string>& parts,
                 std::chrono::nanoseconds origin) {
  io::PendingFile out(file);
  out.append(concat(R"({"displayTimeUnit":"ms","baseTimeNanoseconds":)", origin.count(),
                    R"(,"traceEvents":[)"));
  std::string_view before = "\n";
  for (const std::string& events : parts) {
    if (events.empty()) continue;
    out.append(std::exchange(before, ",\n"));
    out.append(events);
  }
  out.append("\n]}\n");
  out.commit();
}

}  // namespace meshtrain::trainer
