#include "apps/train/compare/page.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <span>

#include "apps/train/compare/charts.h"
#include "apps/train/compare/tables.h"

namespace meshtrain::app {
namespace {

constexpr const char* kPageStart =
    "<!doctype html>\n<html lang='en'>\n<meta charset='utf-8'>\n"
    "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
    "<title>meshtrain compare</title>\n";

// The radio buttons come before <main>, so that these rules can follow them without a script.
constexpr const char* kStyle = R"(
:root { color-scheme: light dark; }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 1180px; margin: 24px auto; padding: 0 16px; }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere; } h3 { font-size: 15px; margin: 0; overflow-wrap: anywhere; }
h2, summary { font-size: 18px; font-weight: bold; margin: 20px 0 8px; } summary { cursor: pointer; }
.pass { color: #1a8a4a; } .fail { color: #d03030; }
.table { overflow-x: auto; margin: 16px 0; } table { border-collapse: collapse; font-size: 13px; white-space: pre; }
th, td { padding: 3px 12px 3px 0; text-align: left; vertical-align: bottom; border-bottom: 1px solid #8884; font-variant-numeric: tabular-nums; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 16px; }
.legend { font-size: 12px; margin: 0; } .legend i { font-style: normal; }
label { margin-right: 10px; } b.choice { margin-right: 4px; } label + b.choice { margin-left: 16px; }
svg text { font-size: 15px; fill: currentColor; opacity: .75; } svg line { stroke: #8884; }
svg line.limit, svg line.stage { stroke: #d03030; stroke-dasharray: 5 4; } svg line.stage { stroke: #888; stroke-width: 2; }
svg line.spike { stroke: #d0303088; stroke-width: 2; }
svg path { fill: none; stroke-width: 2; stroke-linecap: round; stroke-linejoin: round; } svg path.dot { stroke-width: 7; }
svg, path.light, path.strong { display: none; } path.raw { opacity: .25; }
#step:checked ~ main svg.step, #tokens:checked ~ main svg.tokens, #time:checked ~ main svg.time { display: block; }
#light:checked ~ main path.light, #strong:checked ~ main path.strong { display: inline; }
#none:checked ~ main path.raw { opacity: 1; }
)";

enum class Section : uint8_t { kLearning, kExperts, kLayers, kSpeed, kOther };
constexpr std::array kSections{"Learning", "Experts", "Layers", "Speed and memory", "Other series"};

/// A field of the metrics, or with a final slash a family of them.
struct Field {
  std::string name;
  std::string title;
  Section section;
  bool from_zero = false;
  bool is_noisy = false;
};

/// In the order of the page.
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
          {"wps", "Tokens per second per rank", kSpeed, true, true},
          {"mfu", "MFU, %", kSpeed, true, true},
          {"memory_gib", "Peak memory over the ranks, GiB", kSpeed, true},
          {"step_seconds", "Step time, seconds", kSpeed, true, true},
          {"data_wait_seconds", "Wait for data, seconds", kSpeed, true, true},
          {"comm_wait_seconds", "Wait for communication, seconds", kSpeed, true, true},
          {"bytes_sent/", "Bytes that a rank sends in a step", kSpeed, true},
          {"tflops", "TFLOP/s per rank", kOther, true, true},
          {"max_loss", "Highest loss since the line before", kOther},
          {"max_grad_norm", "Highest gradient norm since the line before", kOther, true}};
}

/// The embedding, then the blocks by their numbers, then the head.
auto depth_of(const std::string& name) {
  return std::tuple(name.ends_with("/head"), !name.ends_with("/embedding"), name.size(), name);
}

class Charts {
 public:
  explicit Charts(const Comparison& comparison) : comparison_(&comparison) {
    std::vector<const RunLog*> logs;
    for (const RunSummary& run : comparison.runs) {
      logs.push_back(&run.log);
      for (const auto& [name, series] : run.log.series) left_.insert(name);
    }
    axes_ = x_axes_of(logs);
    for (const char* axis : {"tokens_seen", "timestamp"}) left_.erase(axis);
    if (logs.size() == 1) mark_events(*logs[0]);
    for (const Field& field : known_fields()) {
      add(field);
      if (field.name == "loss" && comparison.kind == Comparison::Kind::kParity) add_differences();
    }
    // A file of another trainer's may have any number of them.
    constexpr int kMostOthers = 200;
    for (int i = 0; i < kMostOthers && !left_.empty(); ++i)
      add({*left_.begin(), *left_.begin(), Section::kOther, false, true});
  }

  [[nodiscard]] std::string controls() const {
    const auto radio = [](const char* group, const std::string& id, const std::string& label,
                          bool on) {
      return concat("<input type='radio' name='", group, "' id='", id, "'", on ? " checked" : "",
                    "><label for='", id, "'>", label, "</label>");
    };
    std::string html = "<b class='choice'>Against</b>";
    for (const XAxis& axis : axes_)
      html += radio("x", axis.id, axis.id == "step" ? "steps" : axis.id, axis.id == "step");
    html += "<b class='choice'>Smoothing</b>";
    const std::string usual = comparison_->kind == Comparison::Kind::kParity ? "none" : "light";
    for (const char* level : {"none", "light", "strong"})
      html += radio("smoothing", level, level, level == usual);
    return html + "\n";
  }

  [[nodiscard]] std::string sections() const {
    std::string html;
    for (const auto& [section, charts] : drawn_) {
      const bool is_long =
          section == Section::kOther || (section == Section::kLayers && !is_report());
      html += concat("<details", is_long ? "" : " open", "><summary>",
                     kSections.at(static_cast<size_t>(section)), "</summary><div class='charts'>\n",
                     charts, "</div></details>\n");
    }
    return html;
  }

 private:
  [[nodiscard]] bool is_report() const { return comparison_->kind == Comparison::Kind::kReport; }

  void mark_events(const RunLog& log) {
    constexpr size_t kMostMarked = 100;
    for (const Event& event : events_of(log)) {
      if (markers_.size() == kMostMarked) break;
      markers_.push_back({event.step, event.is_stage ? "stage" : "spike",
                          concat("step ", event.step, ": ", event.what)});
    }
    for (const char* name : {"spike", "skipped"}) left_.erase(name);
  }

  [[nodiscard]] Chart empty_chart(const Field& field, std::string title) const {
    return {.title = std::move(title),
            .from_zero = field.from_zero,
            .is_noisy = field.is_noisy,
            .bins = field.name == "loss" || field.name == "grad_norm" ? size_t{400} : size_t{100},
            .markers = markers_};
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

  /// One chart for all of a run's layers, sources or tasks.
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
  std::vector<Marker> markers_;
  std::set<std::string> left_;  ///< the series that have no chart yet
  std::map<Section, std::string> drawn_;
};

/// `runs` has the run of each row below the heading, or is empty.
std::string draw(const Table& table, const std::vector<size_t>& runs = {}) {
  if (table.size() < 2) return "";
  std::ostringstream html;
  html << "<div class='table'><table>\n";
  for (size_t row = 0; row < table.size(); ++row) {
    const char* tag = row == 0 ? "th" : "td";
    html << "<tr>";
    if (!runs.empty())
      html << (row == 0 ? "<th></th>"
                        : concat("<td style='color:", color_of(runs[row - 1]), "'>&#9632;</td>"));
    for (const std::string& cell : table[row])
      html << "<" << tag << ">" << escaped(cell) << "</" << tag << ">";
    html << "</tr>\n";
  }
  return html.str() + "</table></div>\n";
}

}  // namespace

std::string as_page(const Comparison& comparison) {
  Table runs = run_table(comparison);
  runs[0].emplace_back("description");
  for (size_t row = 0; row < comparison.order.size(); ++row) {
    const std::optional<trainer::Config>& config =
        comparison.runs[comparison.order[row]].log.config;
    runs[row + 1].push_back(config ? config->job.description : "-");
  }
  const bool is_parity = comparison.kind == Comparison::Kind::kParity;
  const bool is_report = comparison.kind == Comparison::Kind::kReport;
  const Charts charts(comparison);
  return concat(kPageStart, "<style>", kStyle, "</style>\n<h1 class='",
                is_parity ? (comparison.passes() ? "pass" : "fail") : "", "'>",
                escaped(comparison.verdict()), "</h1>\n", draw(runs, comparison.order),
                draw(is_report ? event_table(comparison.runs[0].log) : key_table(comparison)),
                charts.controls(), "<main>\n", charts.sections(), "</main>\n</html>\n");
}

bool is_our_page(const io::Path& file) { return io::file_starts_with(file, kPageStart); }

}  // namespace meshtrain::app
