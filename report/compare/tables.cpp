#include "report/compare/tables.h"

#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <set>

#include "report/compare/breakdown.h"
#include "report/compare/verdict.h"

namespace meshtrain::report {
namespace {

using OrderedJson = nlohmann::ordered_json;

std::optional<double> last_loss(const RunSummary& run) {
  return run.log.steps.empty() ? std::nullopt : run.log.steps.back().loss;
}

std::string difference_cell(const std::optional<double>& value) {
  if (!value) return "-";
  return *value == 0 ? "0" : concat(std::scientific, std::setprecision(1), *value);
}

std::string fixed_cell(const std::optional<double>& value, int decimals, const char* unit = "") {
  return value ? fixed(*value, decimals) + unit : "-";
}

std::string for_terminal(TextTable table) {
  if (table.size() < 2) return "";
  std::vector<std::string> upper;
  for (std::string& heading : table[0]) {
    const size_t end = heading.find('\n');
    upper.push_back(heading.substr(0, end == std::string::npos ? 0 : end));
    heading.erase(0, end + 1);
  }
  if (!std::ranges::all_of(upper, &std::string::empty)) table.insert(table.begin(), upper);
  for (auto& row : table) std::ranges::transform(row, row.begin(), printable);
  return aligned(table) + "\n";
}

std::string count_cell(const std::optional<double>& value) {
  return value && std::abs(*value) < 1e18 ? with_commas(std::llround(*value)) : "-";
}

/// One row of the table of runs, as the heading and the cell of each column.
using Cells = std::vector<std::pair<std::string, std::string>>;

/// Adds a column for each result of validation that any run has logged.
void add_validation(const Comparison& comparison, const RunLog& log, Cells& cells) {
  std::set<std::string> fields;
  for (const RunSummary& run : comparison.runs) {
    for (const auto& [field, series] : run.log.series) fields.insert(field);
  }
  if (fields.contains("val_loss"))
    cells.emplace_back("validation\nloss", fixed_cell(log.last_of("val_loss"), 4));
  constexpr std::string_view kTask = "accuracy/";
  for (const std::string& field : fields) {
    if (!field.starts_with(kTask)) continue;
    cells.emplace_back("accuracy on\n" + printable(field.substr(kTask.size())),
                       fixed_cell(log.last_of(field), 4));
  }
}

std::optional<double> mean_of(const RunSummary& run, const char* rate) {
  return run.speed.mean_rate(run.log.values_of(rate));
}

void add_speed(const Comparison& comparison, const RunSummary& run, Cells& cells) {
  const std::optional<double> spread = run.speed.job_wps_spread;
  cells.emplace_back("tokens/s\nof all ranks",
                     count_cell(run.speed.job_wps) + (spread ? " +- " + count_cell(spread) : ""));
  const auto has_estimate = [](const RunSummary& any) {
    return any.log.estimated_job_wps.has_value();
  };
  if (std::ranges::any_of(comparison.runs, has_estimate))
    cells.emplace_back("plan's\nestimate", count_cell(run.log.estimated_job_wps));
  cells.emplace_back("tokens/s\nper rank", count_cell(mean_of(run, "wps")));
  cells.emplace_back("MFU", fixed_cell(mean_of(run, "mfu"), 1, "%"));
}

Cells cells_of(const Comparison& comparison, size_t place) {
  const RunSummary& run = comparison.runs[comparison.order[place]];
  const bool is_baseline = comparison.order[place] == 0;
  Cells cells;
  if (comparison.is_ranked()) cells.emplace_back("rank", concat(place + 1));
  cells.emplace_back("run", run.log.name);
  cells.emplace_back("layout", run.log.config ? run.log.config->layout : "-");
  cells.emplace_back("steps", with_commas(run.log.last_step()));
  if (comparison.kind == Comparison::Kind::kParity) {
    cells.emplace_back("last loss", fixed_cell(last_loss(run), 4));
    add_validation(comparison, run.log, cells);
    cells.emplace_back("largest loss\ndifference",
                       is_baseline ? "-" : difference_cell(run.worst_loss_difference));
    cells.emplace_back("largest grad norm\ndifference",
                       is_baseline ? "-" : difference_cell(run.worst_grad_norm_difference));
    cells.emplace_back("first step over\nthe tolerance",
                       run.first_step_beyond ? concat(*run.first_step_beyond) : "-");
  } else {
    cells.emplace_back("tokens", count_cell(run.log.last_of("tokens_seen")));
    add_validation(comparison, run.log, cells);
    cells.emplace_back("training loss,\nlast tenth", fixed_cell(run.recent_loss, 4));
  }
  add_speed(comparison, run, cells);
  cells.emplace_back("peak\nmemory", fixed_cell(run.memory_gib, 2, " GiB"));
  return cells;
}

template <class T>
OrderedJson or_null(const std::optional<T>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

OrderedJson changes_as_json(const RunLog& log) {
  if (log.phases.empty()) return nullptr;
  OrderedJson list = OrderedJson::array();
  for (const auto& [step, key, before, after] : changes_in(log))
    list.push_back({{"step", step}, {"key", key}, {"before", before}, {"after", after}});
  return list;
}

OrderedJson json_of(const RunSummary& run) {
  return {{"run", run.log.name},
          {"layout", run.log.config ? OrderedJson(run.log.config->layout) : OrderedJson()},
          {"pass", run.passes()},
          {"failure", or_null(run.log.failure)},
          {"steps", run.log.last_step()},
          {"ends_early", run.ends_early()},
          {"logged_steps", run.log.steps.size()},
          {"val_loss", or_null(run.log.last_of("val_loss"))},
          {"common_steps", run.loss_differences.size()},
          {"last_loss", or_null(last_loss(run))},
          {"worst_loss_difference", or_null(run.worst_loss_difference)},
          {"worst_grad_norm_difference", or_null(run.worst_grad_norm_difference)},
          {"first_step_beyond", or_null(run.first_step_beyond)},
          {"first_different_step", or_null(run.first_different_step)},
          {"job_wps", or_null(run.speed.job_wps)},
          {"job_wps_spread", or_null(run.speed.job_wps_spread)},
          {"estimated_job_wps", or_null(run.log.estimated_job_wps)},
          {"flags", run.log.flags.empty() ? OrderedJson() : OrderedJson(run.log.flags)},
          {"changes", changes_as_json(run.log)},
          {"wps", or_null(mean_of(run, "wps"))},
          {"mfu", or_null(mean_of(run, "mfu"))},
          {"memory_gib", or_null(run.memory_gib)}};
}

void add_breakdowns(OrderedJson& json, const Comparison& comparison, const char* name,
                    const std::vector<Breakdown>& breakdowns) {
  for (const Breakdown& breakdown : breakdowns) {
    OrderedJson& run = json["runs"][comparison.runs[breakdown.run].place_given];
    OrderedJson& owner = breakdown.stage ? run["stages"][*breakdown.stage] : run;
    for (const auto& [kind, amount] : breakdown.amounts) owner[name][kind] = amount;
  }
}

/// Lists each part's share of a step, for each run and each of its pipeline stages.
TextTable time_table(const Comparison& comparison) {
  const std::vector<Breakdown> breakdowns = step_seconds_by_part(comparison);
  const std::vector<std::string> parts = kinds_of(breakdowns);
  const std::vector<std::string> names = comparison.short_names();
  TextTable table{{"where the time goes", "step"}};
  table[0].insert(table[0].end(), parts.begin(), parts.end());
  for (const Breakdown& time : breakdowns) {
    std::vector<std::string> row{time.stage ? concat("  stage ", *time.stage) : names[time.run],
                                 fixed(time.total(), 3) + " s"};
    for (const std::string& part : parts) {
      const double seconds = time.amount_of(part);
      row.push_back(seconds > 0 ? fixed(100 * seconds / time.total(), 1) + "%" : "-");
    }
    table.push_back(std::move(row));
  }
  return table;
}

TextTable event_table(const RunLog& log) {
  constexpr size_t kMostListed = 30;
  TextTable table{{"step", "event", "loss", "grad norm"}};
  const std::vector<Event> events = events_of(log);
  for (const Event& event : std::span(events).first(std::min(kMostListed, events.size()))) {
    const auto found = std::ranges::lower_bound(log.steps, event.step, {}, &LoggedStep::step);
    const LoggedStep row =
        found != log.steps.end() && found->step == event.step ? *found : LoggedStep();
    table.push_back({with_commas(event.step), event.what, fixed_cell(row.loss, 4),
                     fixed_cell(row.grad_norm, 4)});
  }
  if (events.size() > kMostListed)
    table.push_back({"", concat("and ", events.size() - kMostListed, " more"), "", ""});
  return table;
}

TextTable key_table(const Comparison& comparison) {
  TextTable table{{"keys that differ"}};
  const std::vector<std::string> names = comparison.short_names();
  for (const size_t run : comparison.order) table[0].push_back(names[run]);
  for (const auto& [key, values, is_location] : comparison.differing_keys) {
    std::vector<std::string>& row = table.emplace_back(1, key);
    for (const size_t run : comparison.order) row.push_back(values[run]);
  }
  return table;
}

}  // namespace

TextTable run_table(const Comparison& comparison) {
  TextTable table(comparison.runs.size() + 1);
  for (size_t place = 0; place < comparison.runs.size(); ++place) {
    for (const auto& [heading, cell] : cells_of(comparison, place)) {
      if (place == 0) table[0].push_back(heading);
      table[place + 1].push_back(cell);
    }
  }
  return table;
}

TextTable failure_table(const Comparison& comparison) {
  TextTable table{{"failed run", "cause"}};
  for (const RunSummary& run : comparison.failed)
    table.push_back({run.log.name, run.log.failure.value_or("")});
  return table;
}

std::string flags_of_fastest(const Comparison& comparison) {
  if (!comparison.fastest) return "";
  const RunLog& log = comparison.runs[*comparison.fastest].log;
  return log.flags.empty() ? "" : concat("The flags of ", log.name, ": ", log.flags);
}

TextTable detail_table(const Comparison& comparison) {
  return comparison.kind == Comparison::Kind::kReport ? event_table(comparison.runs[0].log)
                                                      : key_table(comparison);
}

TextTable change_table(const Comparison& comparison) {
  constexpr size_t kMostOfARun = 40;
  TextTable table{{"changes within a run", "from step", "key", "before", "after"}};
  const std::vector<std::string> names = comparison.short_names();
  for (const size_t run : comparison.order) {
    const std::vector<Change> changes = changes_in(comparison.runs[run].log);
    for (const Change& change : std::span(changes).first(std::min(kMostOfARun, changes.size())))
      table.push_back(
          {names[run], with_commas(change.step), change.key, change.before, change.after});
    if (changes.size() > kMostOfARun) {
      table.push_back(
          {names[run], "", concat("and ", changes.size() - kMostOfARun, " more"), "", ""});
    }
  }
  return table;
}

std::string as_text(const Comparison& comparison) {
  const std::string flags = flags_of_fastest(comparison);
  return concat(for_terminal(run_table(comparison)), for_terminal(failure_table(comparison)),
                for_terminal(time_table(comparison)), for_terminal(detail_table(comparison)),
                for_terminal(change_table(comparison)),
                flags.empty() ? "" : printable(flags) + "\n", printable(verdict_on(comparison)),
                "\n");
}

std::string as_json(const Comparison& comparison, const std::string& measured) {
  OrderedJson json{
      {"pass", comparison.passes()},       {"bit_identical", comparison.is_bit_identical()},
      {"tolerance", comparison.tolerance}, {"fastest", nullptr},
      {"runs", OrderedJson::array()},      {"differing_keys", OrderedJson::object()}};
  if (comparison.fastest) json["fastest"] = comparison.runs[*comparison.fastest].log.name;
  for (const auto* runs : {&comparison.runs, &comparison.failed}) {
    for (const RunSummary& run : *runs) json["runs"][run.place_given] = json_of(run);
  }
  add_breakdowns(json, comparison, "seconds", step_seconds_by_part(comparison));
  add_breakdowns(json, comparison, "memory_gib_by_kind", peak_gib_by_kind(comparison));
  if (!comparison.why_unranked.empty())
    json.update({{"ranked_by", nullptr}, {"not_ranked_because", comparison.why_unranked}});
  if (comparison.is_ranked()) {
    json["ranked_by"] = comparison.ranks_by_validation() ? "val_loss" : "loss";
    for (size_t place = 0; place < comparison.order.size(); ++place)
      json["runs"][comparison.runs[comparison.order[place]].place_given]["rank"] = place + 1;
  }
  for (auto [key, values, is_location] : comparison.differing_keys) {
    // Each list has a value for every run, as `runs` has.
    for (const RunSummary& run : comparison.failed)
      values.insert(values.begin() + static_cast<ptrdiff_t>(run.place_given), "-");
    json["differing_keys"][key] = values;
  }
  if (!measured.empty()) json["measured"] = OrderedJson::parse(measured);
  return json.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace meshtrain::report
