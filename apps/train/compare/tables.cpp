#include "apps/train/compare/tables.h"

#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>

namespace meshtrain::app {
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

std::string aligned(Table table) {
  for (auto& row : table) std::ranges::transform(row, row.begin(), printable);
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      text +=
          row[i] + (i + 1 == row.size() ? "\n" : std::string(widths[i] - row[i].size() + 2, ' '));
    }
  }
  return text;
}

template <class T>
OrderedJson or_null(const std::optional<T>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

}  // namespace

Table run_table(const Comparison& comparison) {
  Table table{{"run", "layout", "steps", "last loss", "loss diff", "norm diff", "beyond at", "wps",
               "mfu", "memory"}};
  for (const RunSummary& run : comparison.runs) {
    const bool is_first = table.size() == 1;
    table.push_back({run.log.name, run.log.layout.empty() ? "-" : run.log.layout,
                     with_commas(std::ssize(run.log.steps)), fixed_cell(last_loss(run), 4),
                     is_first ? "-" : difference_cell(run.worst_loss_difference),
                     is_first ? "-" : difference_cell(run.worst_grad_norm_difference),
                     run.first_step_beyond ? concat("step ", *run.first_step_beyond) : "-",
                     run.wps ? with_commas(std::llround(*run.wps)) : "-",
                     fixed_cell(run.mfu, 1, "%"), fixed_cell(run.memory_gib, 2, " GiB")});
  }
  return table;
}

Table key_table(const Comparison& comparison) {
  Table table{{"keys that differ"}};
  for (size_t run = 1; run <= comparison.runs.size(); ++run)
    table[0].push_back(concat("run ", run));
  for (const auto& [key, values] : comparison.differing_keys) {
    table.push_back(values);
    table.back().insert(table.back().begin(), key);
  }
  return table;
}

std::string as_text(const Comparison& comparison) {
  return concat(aligned(run_table(comparison)), "\n",
                comparison.differing_keys.empty() ? "" : aligned(key_table(comparison)) + "\n",
                printable(comparison.verdict()), "\n");
}

std::string as_json(const Comparison& comparison) {
  OrderedJson json{{"pass", comparison.passes()},
                   {"bit_identical", comparison.is_bit_identical()},
                   {"tolerance", comparison.tolerance},
                   {"runs", OrderedJson::array()},
                   {"differing_keys", OrderedJson::object()}};
  for (const RunSummary& run : comparison.runs) {
    json["runs"].push_back(
        {{"run", run.log.name},
         {"layout", run.log.layout.empty() ? OrderedJson() : OrderedJson(run.log.layout)},
         {"pass", run.passes()},
         {"steps", run.log.steps.size()},
         {"common_steps", run.loss_differences.size()},
         {"last_loss", or_null(last_loss(run))},
         {"worst_loss_difference", or_null(run.worst_loss_difference)},
         {"worst_grad_norm_difference", or_null(run.worst_grad_norm_difference)},
         {"first_step_beyond", or_null(run.first_step_beyond)},
         {"first_different_step", or_null(run.first_different_step)},
         {"wps", or_null(run.wps)},
         {"mfu", or_null(run.mfu)},
         {"memory_gib", or_null(run.memory_gib)}});
  }
  for (const auto& [key, values] : comparison.differing_keys) json["differing_keys"][key] = values;
  return json.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace meshtrain::app
