#pragma once

#include <optional>
#include <vector>

#include "job/parse.h"
#include "job/resolve.h"
#include "report/launches.h"

namespace meshtrain::job {

/// The plan of `train --repeat`: the launches of a run whose steps still count, each with a config
/// that writes only into the new dump folder. It only reads the run. How far the repeat has come
/// follows from the new folder's checkpoints, so each rank and each later attempt finds the same.
class Repeat {
 public:
  /// Refuses a run whose launches are not all recorded, an override that would make it another run,
  /// and a new folder that lies in the run or holds some other run.
  Repeat(const io::Path& run, std::vector<Override> overrides, const Registry& registry);

  /// A part is a launch, together with those after it that only resumed it unchanged.
  [[nodiscard]] size_t part_count() const { return parts_.size(); }
  /// Returns the first part that has steps left, or else the last one.
  [[nodiscard]] size_t next_part() const;
  /// Returns how many ranks a part takes: those of its launch, unless there are fewer `at_hand` or
  /// a degree is overridden. Without that number, it refuses to put several machines' ranks on one.
  [[nodiscard]] int ranks_of(size_t part, std::optional<int> at_hand) const;
  [[nodiscard]] const Config& config_of(size_t part) const { return parts_.at(part).config; }

  /// Resolves a part, and refuses other data or starting weights than its launch had.
  [[nodiscard]] JobSpec resolve(size_t part, int ranks, const Log& log,
                                const MemoryCheck& check_memory) const;
  /// Refuses changed data, or a mesh that does not fit, in the parts after this one, which `spec`
  /// is resolved from.
  void check_later_parts(size_t part, const JobSpec& spec, std::optional<int> at_hand) const;

 private:
  struct Part {
    report::Launch launch;  ///< Its steps are those of the part.
    Config config;
  };

  [[nodiscard]] bool overrides(const std::string& key) const;
  [[nodiscard]] bool overrides_a_degree() const;
  /// Gives each matching key its default, unless the command line sets it.
  void reset_keys(Config& config, bool (*matches)(const std::string&)) const;
  void resolve_paths(Config& config, const io::Path& directory) const;
  [[nodiscard]] Config config_for(const report::Launch& launch, const Registry& registry) const;
  [[nodiscard]] bool keeps_mesh(const Part& part, int ranks) const;
  [[nodiscard]] Config config_on(const Part& part, int ranks) const;
  void add_part(const report::LaunchSpan& span, const Registry& registry);
  void check_outputs(const Config& config) const;
  void check_resumes_this_repeat() const;
  void check_data(const Part& part, const data::DataSpec& data) const;

  io::Path run_;
  std::vector<Override> overrides_;
  std::vector<Part> parts_;
};

}  // namespace meshtrain::job
