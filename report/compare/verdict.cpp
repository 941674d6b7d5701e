#include "report/compare/verdict.h"

#include <algorithm>
#include <cmath>

#include "diagnostics/text.h"

namespace meshtrain::report {
namespace {

std::string report_on(const RunLog& log) {
  const auto ends_at = [&](const char* what, const char* field) {
    const std::optional<double> last = log.last_of(field);
    return last ? concat(", a ", what, " of ", fixed(*last, 4)) : "";
  };
  return concat(
      log.name, " has ", counted(log.last_step(), "step"),
      log.last_step() < log.planned_steps() ? " of " + with_commas(log.planned_steps()) : "",
      ends_at("loss", "loss"), ends_at("validation loss", "val_loss"), ", and ",
      counted(std::ranges::count(log.values_of("spike"), 1, &Point::value), "spike"), ".");
}

std::string ranking_of(const Comparison& comparison) {
  if (!comparison.is_ranked()) {
    return concat("The runs are not ranked: ", comparison.why_unranked,
                  ", so their losses measure different things. `meshtrain eval RUN --data FILE` "
                  "gives each one's bits per byte on the same text.");
  }
  const RunSummary& best = comparison.runs[comparison.order[0]];
  if (std::isnan(comparison.score_of(best))) return "No run ends with a finite loss to rank it by.";
  return concat(best.log.name, " has the lowest ",
                comparison.ranks_by_validation() ? "validation loss: " : "training loss: ",
                fixed(comparison.score_of(best), 4), ".",
                comparison.ranks_by_validation()
                    ? ""
                    : " Set validation.enable in all to rank them on held-out data.");
}

/// Says in words how the runs agree at the steps that they all logged.
std::string agreement_of(const Comparison& comparison) {
  const std::vector<RunSummary>& runs = comparison.runs;
  const double tolerance = comparison.tolerance;
  const auto failing = std::ranges::find_if_not(runs, &RunSummary::agrees);
  if (comparison.is_bit_identical()) {
    const auto shared = [](const RunSummary& run) { return std::ssize(run.loss_differences); };
    return concat("The runs are bit-identical at the ",
                  counted(shared(*std::ranges::min_element(runs, {}, shared)), "step"),
                  " that they all logged",
                  failing == runs.end()
                      ? "."
                      : concat(", but step ", failing->first_step_beyond.value_or(0), " of ",
                               failing->log.name, " is not finite."));
  }
  const auto earliest = std::ranges::min_element(
      runs, {}, [](const RunSummary& run) { return run.first_different_step.value_or(INT64_MAX); });
  const std::optional<int64_t> first = earliest->first_different_step;
  const int64_t unseen = earliest->last_same_step.value_or(first.value_or(0) - 1) + 1;
  const std::string when =
      concat("at step ", first.value_or(0),
             unseen < first ? concat(", or in the unlogged steps from ", unseen) : "");
  const std::string bits = first ? concat(" The bits first differ ", when,
                                          runs.size() > 2 ? ", in " + earliest->log.name : "", ".")
                                 : "";
  if (comparison.kind == Comparison::Kind::kAblation) {
    return concat(ranking_of(comparison), first ? concat(" The runs first differ ", when, ".") : "",
                  failing == runs.end() ? concat(" They agree within ", tolerance, ".") : "");
  }
  if (failing == runs.end()) return concat("The runs agree within ", tolerance, ".", bits);
  if (const std::optional<int64_t> step = failing->first_step_beyond) {
    return concat("The runs differ: ", failing->log.name, " is not within ", tolerance, " at step ",
                  *step, ".", bits);
  }
  return concat(
      "The runs cannot be compared: ", failing->log.name,
      failing->log.steps.empty() ? " logs no loss." : " has no step in common with the first.");
}

std::string result_of(const Comparison& comparison) {
  const std::vector<RunSummary>& runs = comparison.runs;
  if (comparison.kind == Comparison::Kind::kReport) return report_on(runs[0].log);
  const auto early = std::ranges::find_if(
      runs, [](const RunSummary& run) { return run.ends_early() && !run.log.steps.empty(); });
  if (early == runs.end()) return agreement_of(comparison);
  const int64_t last = early->log.last_step();
  const bool was_planned = early->log.planned_steps() > 0 && last >= early->log.planned_steps();
  return concat(early->log.name,
                was_planned ? " is shorter: it ends at step " : " ends early, at step ",
                with_commas(last), " of ", with_commas(early->expected_steps), ". ",
                agreement_of(comparison));
}

std::string whole_number(double value) { return with_commas(std::llround(std::min(value, 1e18))); }

/// Names the fastest run, and the others that the measurement cannot tell from it.
std::string winner_of(const Comparison& comparison, const RunSummary& best) {
  const double pace = best.speed.job_wps.value_or(0);
  const std::optional<double> spread = best.speed.job_wps_spread;
  const std::optional<double> estimate = best.log.estimated_job_wps;
  std::vector<std::string> close;
  for (const RunSummary& run : comparison.runs) {
    const double noise = std::hypot(spread.value_or(0), run.speed.job_wps_spread.value_or(0));
    if (&run != &best && run.passes() && run.speed.job_wps && pace - *run.speed.job_wps < noise)
      close.push_back(run.log.name);
  }
  return concat("The fastest that agrees is ", best.log.name, ", with ", whole_number(pace),
                spread ? " +- " + whole_number(*spread) : "", " tokens/s on all its ranks",
                estimate ? concat(" (plan estimates ", whole_number(*estimate), ")") : "", ".",
                close.empty() ? ""
                              : concat(" ", join(close), close.size() == 1 ? " is" : " are",
                                       " within the spread."));
}

}  // namespace

std::string verdict_on(const Comparison& comparison) {
  if (comparison.runs.empty()) return "All runs failed.";
  std::vector<std::string> sentences;
  sentences.reserve(comparison.failed.size() + 2);
  for (const RunSummary& run : comparison.failed) sentences.push_back(run.log.name + " failed.");
  sentences.push_back(result_of(comparison));
  if (comparison.fastest && comparison.runs.size() > 1)
    sentences.push_back(winner_of(comparison, comparison.runs[*comparison.fastest]));
  return join(sentences, " ");
}

}  // namespace meshtrain::report
