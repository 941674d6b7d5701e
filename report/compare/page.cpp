#include "report/compare/page.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "report/compare/bars.h"
#include "report/compare/charts.h"
#include "report/compare/tables.h"
#include "report/compare/verdict.h"

namespace meshtrain::report {
namespace {

enum class Section : uint8_t { kLearning, kExperts, kLayers, kSpeed, kParts, kOther };
constexpr std::array kSections{
    "Learning", "Experts", "Layers", "Speed and memory", "Time and memory by kind", "Other series"};

/// A field of the metrics, or with a final slash a family of them.
struct Field {
  std::string name;
  std::string title;
  Section section;
  bool from_zero = false;
  bool is_noisy = false;
};

/// Returns the fields in the order of the page.
std::vector<Field> known_fields() {
  using enum Section;
  return {{"loss", "Loss", kLearning, false, true},
          {"val_loss", "Validation loss", kLearning},
          {"grad_norm", "Gradient norm", kLearning, true, true},
          {"lr", "Learning rate", kLearning, true},
          {"val_loss/", "Validation loss of each set", kLearning},
          {"accuracy/", "Accuracy", kLearning},
          {"accuracy_normalized/", "Accuracy, normalized by length", kLearning},
          {"loss/", "Loss of each source", kLearning, false, true},
          {"z_loss", "z-loss", kLearning, false, true},
          {"expert_load", "The busiest expert's tokens over the mean", kExperts, true, true},
          {"balance_loss", "Balance loss", kExperts, false, true},
          {"activation_rms/", "Activation RMS", kLayers, true},
          {"max_attention_logit/", "Largest attention logit", kLayers, true},
          {"grad_norm/", "Gradient norm of each layer", kLayers, true},
          {"weight_norm/", "Weight norm", kLayers, true},
          {"update_norm/", "Update norm", kLayers, true},
          {"job_wps", "Tokens per second of all ranks", kSpeed, true, true},
          {"wps", "Tokens per second per rank", kSpeed, true, true},
          {"mfu", "MFU, %", kSpeed, true, true},
          {"memory_gib", "Peak memory over the ranks, GiB", kSpeed, true},
          {"step_seconds", "Step time, seconds", kSpeed, true, true},
          {"max_step_seconds", "Longest step since the line before, seconds", kSpeed, true},
          {"slowest_rank", "The slowest rank", kSpeed, true},
          {"data_wait_seconds", "Wait for data, seconds", kSpeed, true, true},
          {"comm_wait_seconds", "Wait for communication, seconds", kSpeed, true, true},
          {"bytes_sent/", "Bytes that a rank sends in a step", kSpeed, true},
          {"seconds/", "Seconds of a step", kParts, true, true},
          {"memory_gib/", "Peak memory, GiB", kParts, true},
          {"tflops", "TFLOP/s per rank", kOther, true, true},
          {"max_loss", "Highest loss since the line before", kOther},
          {"max_grad_norm", "Highest gradient norm since the line before", kOther, true}};
}

/// Sorts the embedding first, then the blocks by their numbers, and then the head.
auto depth_of(const std::string& name) {
  return std::tuple(name.ends_with("/head"), !name.ends_with("/embedding"), name.size(), name);
}

Html radio(const char* group, const std::string& id, const std::string& label, bool is_checked) {
  return fill(
      "radio",
      {{"group", group}, {"id", id}, {"label", label}, {"checked", is_checked ? " checked" : ""}});
}

/// Draws a chart for each series that the runs have logged.
class Charts {
 public:
  explicit Charts(const Comparison& comparison)
      : comparison_(&comparison), axes_(x_axes_of(comparison.runs)) {
    for (const RunSummary& run : comparison.runs) {
      for (const auto& [name, series] : run.log.series) left_.insert(name);
    }
    // These fields make the axes and the bars.
    for (const char* name :
         {"tokens_seen", "timestamp", "steps_timed", "startup_seconds", "startup_tokens"})
      left_.erase(name);
    std::erase_if(left_, [](const std::string& name) { return name.starts_with("stage/"); });
    mark_events();
    for (const Field& field : known_fields()) {
      add(field);
      if (field.name == "loss" && comparison.kind == Comparison::Kind::kParity) add_differences();
    }
    // Another trainer's file may have any number of unknown series.
    constexpr int kMostOthers = 200;
    for (int i = 0; i < kMostOthers && !left_.empty(); ++i)
      add({*left_.begin(), *left_.begin(), Section::kOther, false, true});
  }

  [[nodiscard]] Html x_axis_choices() const {
    Html html;
    for (const XAxis& axis : axes_)
      html += radio("x", axis.id, axis.id == "step" ? "steps" : axis.id, axis.id == "step");
    return html;
  }

  [[nodiscard]] Html sections() const {
    Html html;
    for (const auto& [section, charts] : drawn_) {
      const bool has_families = section == Section::kLayers || section == Section::kParts;
      const bool is_long = section == Section::kOther || (has_families && !is_report());
      html += fill("section", {{"open", is_long ? "" : " open"},
                               {"title", kSections.at(static_cast<size_t>(section))},
                               {"charts", charts}});
    }
    return html;
  }

 private:
  [[nodiscard]] bool is_report() const { return comparison_->kind == Comparison::Kind::kReport; }

  void mark_events() {
    constexpr size_t kMostMarked = 100;
    for (size_t run = 0; run < comparison_->runs.size(); ++run)
      std::ranges::copy(change_events(comparison_->runs[run].log, run),
                        std::back_inserter(events_));
    if (is_report()) {
      std::ranges::copy(events_of(comparison_->runs[0].log), std::back_inserter(events_));
      for (const char* name : {"spike", "skipped"}) left_.erase(name);
    }
    events_.resize(std::min(events_.size(), kMostMarked));
  }

  [[nodiscard]] Chart empty_chart(const Field& field, std::string title) const {
    return {.title = std::move(title),
            .from_zero = field.from_zero,
            .is_noisy = field.is_noisy,
            .bins = field.name == "loss" || field.name == "grad_norm" ? size_t{400} : size_t{100},
            .events = events_};
  }

  void add(const Field& field) {
    std::vector<std::string> names;
    std::ranges::copy_if(left_, std::back_inserter(names), [&](const std::string& name) {
      return field.name.ends_with('/') ? name.starts_with(field.name) : name == field.name;
    });
    for (const std::string& name : names) left_.erase(name);
    if (field.section == Section::kLayers) std::ranges::sort(names, {}, depth_of);
    if (is_report() && field.name.ends_with('/') && !names.empty()) {
      add_family(field, names);
      return;
    }
    for (const std::string& name : names) {
      const std::string member = name.substr(field.name.size());
      Chart chart = empty_chart(field, member.empty() ? field.title : field.title + ": " + member);
      for (size_t run = 0; run < comparison_->runs.size(); ++run)
        chart.lines.push_back(line_of(run, comparison_->runs[run].log.values_of(name)));
      drawn_[field.section] += draw(chart, axes_);
    }
  }

  /// Draws one chart for all of a run's layers, sources or tasks.
  void add_family(const Field& field, const std::vector<std::string>& names) {
    Chart chart = empty_chart(field, field.title);
    chart.has_legend = true;
    for (size_t i = 0; i < names.size(); ++i) {
      const std::string by_depth =
          concat("hsl(", 250 - (230 * i / std::max<size_t>(1, names.size() - 1)), ",75%,48%)");
      chart.lines.push_back({.run = 0,
                             .label = names[i].substr(field.name.size()),
                             .color = field.section == Section::kLayers ? by_depth : color_of(i),
                             .points = comparison_->runs[0].log.values_of(names[i])});
    }
    drawn_[field.section] += draw(chart, axes_);
  }

  void add_differences() {
    const auto power = [](double value) { return std::log10(std::max(value, 1e-10)); };
    Chart chart{.title = "Difference in loss, and the tolerance",
                .limit = power(comparison_->tolerance)};
    for (size_t run = 1; run < comparison_->runs.size(); ++run) {
      chart.lines.push_back(line_of(run, comparison_->runs[run].loss_differences));
      for (Point& point : chart.lines.back().points) point.value = power(point.value);
    }
    drawn_[Section::kLearning] += draw(chart, axes_);
  }

  [[nodiscard]] Line line_of(size_t run, Series points) const {
    return {.run = run,
            .label = comparison_->runs[run].log.name,
            .color = color_of(run),
            .points = std::move(points),
            .is_dashed = run > 0 && comparison_->kind == Comparison::Kind::kParity};
  }

  const Comparison* comparison_;
  std::vector<XAxis> axes_;
  std::vector<Event> events_;
  std::set<std::string> left_;  ///< the series that have no chart yet
  std::map<Section, Html> drawn_;
};

/// `runs` has the run of each row below the heading, or is empty.
Html draw_table(const TextTable& table, const std::vector<size_t>& runs = {}) {
  if (table.size() < 2) return {};
  Html rows;
  for (size_t row = 0; row < table.size(); ++row) {
    Html cells;
    if (!runs.empty()) {
      cells = row == 0 ? fill("heading_cell", {{"text", ""}})
                       : fill("color_cell", {{"color", color_of(runs[row - 1])}});
    }
    for (const std::string& text : table[row])
      cells += fill(row == 0 ? "heading_cell" : "cell", {{"text", text}});
    rows += fill("row", {{"cells", cells}});
  }
  return fill("table", {{"rows", rows}});
}

}  // namespace

std::string as_page(const Comparison& comparison) {
  TextTable runs = run_table(comparison);
  runs[0].emplace_back("description");
  for (size_t row = 0; row < comparison.order.size(); ++row) {
    const std::optional<RunConfig>& config = comparison.runs[comparison.order[row]].log.config;
    runs[row + 1].push_back(config ? config->get<std::string>("job.description") : "-");
  }
  const bool is_parity = comparison.kind == Comparison::Kind::kParity;
  Html smoothings;
  for (const std::string level : {"none", "light", "strong"})
    smoothings += radio("smoothing", level, level, level == (is_parity ? "none" : "light"));
  const bool is_judged = is_parity || comparison.has_failure();
  const std::string flags = flags_of_fastest(comparison);
  const Charts charts(comparison);
  return fill("page", {{"result", is_judged ? (comparison.passes() ? "pass" : "fail") : ""},
                       {"verdict", verdict_on(comparison)},
                       {"flags", flags.empty() ? Html() : fill("flags", {{"text", flags}})},
                       {"runs", draw_table(runs, comparison.order)},
                       {"failures", draw_table(failure_table(comparison))},
                       {"breakdowns", draw_breakdowns(comparison)},
                       {"details", draw_table(detail_table(comparison))},
                       {"changes", draw_table(change_table(comparison))},
                       {"x_axes", charts.x_axis_choices()},
                       {"smoothings", smoothings},
                       {"sections", charts.sections()}})
      .markup;
}

bool is_our_page(const io::Path& file) {
  const std::string_view page = html_part("page");
  return io::file_starts_with(file, page.substr(0, page.find("<style>")));
}

}  // namespace meshtrain::report
