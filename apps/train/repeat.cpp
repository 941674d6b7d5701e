#include "job/repeat.h"

#include "apps/train/stop_signal.h"
#include "apps/train/train.h"

namespace meshtrain::app {
namespace {

JobLoader loader_of_part(const job::Repeat& repeat, size_t part) {
  return std::bind_front(&job::Repeat::resolve, &repeat, part);
}

/// A rank has the user's command, whose flags for launching were meant for its parent.
int run_rank_of_part(TrainOptions options) {
  const size_t part = std::stoul(io::read_file(options.repeat_part));
  options.nproc = options.nnodes = options.node_rank = std::nullopt;
  options.master = {};
  options.command_line.erase(std::ranges::find(options.command_line, kRepeatPartFlag),
                             options.command_line.end());
  std::optional<job::Repeat> repeat;
  // An error reaches the parent only from within the job.
  return run_job(options, [&](int ranks, const Log& log, const job::MemoryCheck& check_memory) {
    return repeat.emplace(options.repeat, options.overrides, options.registry)
        .resolve(part, ranks, log, check_memory);
  });
}

/// `at_hand` is unset if this machine is to start as many ranks as each launch had.
int lead_repeat(const job::Repeat& repeat, parallel::Crew& crew, std::optional<int> at_hand) {
  const auto check = [&](size_t part) {
    const int ranks = repeat.ranks_of(part, at_hand);
    return load_job(loader_of_part(repeat, part),
                    {.total = ranks, .on_this_machine = crew.ranks_here(ranks)}, {});
  };
  const size_t first = repeat.next_part();
  // What would stop a later part is refused now, and not after days.
  repeat.check_later_parts(first, check(first), at_hand);
  const auto stop_signal = watch_for_stop(/*second_interrupt_kills=*/true);
  for (size_t part = first; part < repeat.part_count(); ++part) {
    if (part > first) std::ignore = check(part);
    if (const int request = crew.stop_request(stop_signal)) return 128 + request;
    const parallel::Outcome outcome =
        crew.run(repeat.ranks_of(part, at_hand), concat(part), stop_signal);
    if (!outcome.error.empty()) {
      if (outcome.status != kRefused)
        note_in_log(repeat.config_of(part).run.dump_folder, "error: " + printable(outcome.error));
      print_error(outcome.error);
    }
    if (outcome.status != 0) return outcome.status;
  }
  return 0;
}

}  // namespace

int run_repeat(const TrainOptions& options) {
  if (!options.repeat_part.empty()) return run_rank_of_part(options);
  const job::Repeat repeat(options.repeat, options.overrides, options.registry);
  const PlaceInCrew place = place_in_crew(options);
  std::vector<std::string> rank_command = options.command_line;
  rank_command.emplace_back(kRepeatPartFlag);
  const auto lead = [&](parallel::Crew& crew) {
    return lead_repeat(repeat, crew,
                       place.takes_any_number ? std::nullopt : std::optional(crew.ranks()));
  };
  return run_in_crew(place.member, {.comm = repeat.config_of(repeat.part_count() - 1).comm,
                                    .rank_command = std::move(rank_command),
                                    .output = parallel::Crew::Output::kStandard,
                                    .lead = lead});
}

}  // namespace meshtrain::app
