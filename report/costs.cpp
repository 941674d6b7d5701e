#include "report/costs.h"

#include <algorithm>

#include "diagnostics/text.h"

namespace meshtrain::report {
namespace {

using parallel::Part;

constexpr double kBytesInGib = 0x1p30;

double busy_of(const RankCosts& rank) { return rank.times.busy(); }
double memory_of(const RankCosts& rank) { return rank.memory.total(); }

void add_scaled(parallel::Times& sum, const parallel::Times& term, double factor) {
  for (size_t part = 0; part < parallel::kPartCount; ++part)
    sum.seconds.at(part) += factor * term.seconds.at(part);
  sum.waited += factor * term.waited;
}

double comm_wait_of(const parallel::Times& times) {
  double seconds = 0;
  for (const Part part :
       {Part::kPp, Part::kDdp, Part::kFsdp, Part::kCp, Part::kTp, Part::kEp, Part::kBubble})
    seconds += times[part];
  return seconds;
}

/// Lists the parts that a run has. An axis with a group has always taken some time.
std::vector<Part> parts_in(const Costs& costs) {
  std::vector<Part> parts;
  for (size_t index = 0; index < parallel::kPartCount; ++index) {
    const auto part = static_cast<Part>(index);
    const bool is_of_pipeline = part == Part::kPp || part == Part::kBubble;
    if (is_of_pipeline ? costs.stages.size() > 1 : costs.run.times[part] != 0)
      parts.push_back(part);
  }
  return parts;
}

std::array<std::pair<const char*, double>, 5> by_kind(const Memory& memory) {
  return {{{"weights", memory.weights},
           {"gradients", memory.gradients},
           {"optimizer", memory.optimizer},
           {"activations", memory.activations},
           {"runtime", memory.runtime}}};
}

void append_costs(Row& row, const std::string& prefix, const RankCosts& costs,
                  const std::vector<Part>& parts) {
  for (const Part part : parts)
    row.emplace_back(prefix + "seconds/" + name_of(part), costs.times[part]);
  for (const auto& [kind, bytes] : by_kind(costs.memory))
    row.emplace_back(prefix + "memory_gib/" + kind, bytes / kBytesInGib);
}

std::string shares_of_time(const parallel::Times& times, const std::vector<Part>& parts) {
  std::string text;
  for (const Part part : parts)
    text += concat("  ", name_of(part), " ", fixed(100 * times[part] / times.total(), 1), "%");
  return text;
}

}  // namespace

void Costs::summarize(std::span<const RankCosts> all, int pipeline_ranks) {
  const double per_step = 1 / static_cast<double>(steps.count);
  const size_t ranks_of_stage = all.size() / pipeline_ranks;
  for (size_t first = 0; first < all.size(); first += ranks_of_stage) {
    const auto members = all.subspan(first, ranks_of_stage);
    RankCosts& stage = stages.emplace_back();
    stage.memory = std::ranges::max_element(members, {}, memory_of)->memory;
    add_scaled(stage.times, std::ranges::max_element(members, {}, busy_of)->times, per_step);
    add_scaled(run.times, stage.times, 1.0 / pipeline_ranks);
  }
  run.memory = std::ranges::max_element(stages, {}, memory_of)->memory;

  std::vector<double> busy;
  for (const RankCosts& rank : all) {
    most_data_wait = std::max(most_data_wait, per_step * rank.times[Part::kData]);
    most_comm_wait = std::max(most_comm_wait, per_step * comm_wait_of(rank.times));
    busy.push_back(per_step * rank.times.busy());
  }
  ranks = static_cast<int>(all.size());
  slowest_rank = static_cast<int>(std::ranges::max_element(busy) - busy.begin());
  slowest_busy = busy[slowest_rank];
  const auto median = busy.begin() + ((ranks - 1) / 2);
  std::ranges::nth_element(busy, median);
  median_busy = *median;
}

void Costs::append_to(Row& row) const {
  row.emplace_back("steps_timed", steps.count);
  row.emplace_back("max_step_seconds", max_step_seconds);
  if (startup.count > 0) {
    row.emplace_back("startup_seconds", startup.seconds);
    row.emplace_back("startup_tokens", startup.tokens);
  }
  row.emplace_back("data_wait_seconds", most_data_wait);
  row.emplace_back("comm_wait_seconds", most_comm_wait);
  row.emplace_back("memory_gib", run.memory.total() / kBytesInGib);
  const std::vector<Part> parts = parts_in(*this);
  append_costs(row, "", run, parts);
  for (size_t stage = 0; stages.size() > 1 && stage < stages.size(); ++stage)
    append_costs(row, concat("stage/", stage, "/"), stages[stage], parts);
  if (ranks == 1) return;
  row.emplace_back("slowest_rank", int64_t{slowest_rank});
  row.emplace_back("slowest_host", slowest_host);
}

std::vector<std::string> Costs::describe(std::span<const std::string> stage_names) const {
  const std::vector<Part> parts = parts_in(*this);
  std::vector lines{
      concat("time: ", fixed(step_seconds(), 3), " s a step", shares_of_time(run.times, parts),
             ranks > 1 ? concat("  slowest: rank ", slowest_rank, " on ", slowest_host) : "")};
  for (size_t stage = 0; stages.size() > 1 && stage < stages.size(); ++stage) {
    lines.push_back(concat("  stage ", stage, " (", stage_names[stage],
                           "): ", fixed(stages[stage].memory.total() / kBytesInGib, 2), "GiB",
                           shares_of_time(stages[stage].times, parts)));
  }
  return lines;
}

}  // namespace meshtrain::report
