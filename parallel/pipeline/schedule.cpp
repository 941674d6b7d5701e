#include "parallel/pipeline/schedule.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <optional>
#include <set>

namespace meshtrain::parallel {
namespace {

using Kind = Action::Kind;
using Actions = std::vector<Action>;

/// Returns the 1F1B order: `warmup` forwards, then one forward and one backward in turn, then the
/// remaining backwards.
Actions alternate(const Actions& forwards, const Actions& backwards, int warmup) {
  Actions actions;
  const int count = static_cast<int>(forwards.size());
  const int lead = std::min(warmup, count);
  for (int i = 0; i < count + lead; ++i) {
    if (i < count) actions.push_back(forwards[i]);
    if (i >= lead) actions.push_back(backwards[i - lead]);
  }
  return actions;
}

/// Returns a rank's actions under GPipe, 1F1B or interleaved 1F1B. Stage `s` is on rank `s %
/// ranks`, and micro-batches go through a rank's stages in rounds of `ranks`.
Actions looped_actions(ScheduleKind kind, int rank, int ranks, int chunks, int micro_batches) {
  Actions forwards;
  Actions backwards;
  for (int first = 0; first < micro_batches; first += ranks) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      for (int batch = first; batch < first + ranks; ++batch) {
        forwards.push_back({Kind::kForward, (chunk * ranks) + rank, batch});
        backwards.push_back({Kind::kBackward, ((chunks - 1 - chunk) * ranks) + rank, batch});
      }
    }
  }
  const int behind = ranks - 1 - rank;
  int warmup = chunks == 1 ? behind : ((chunks - 1) * ranks) + (2 * behind);
  if (kind == ScheduleKind::kGPipe) warmup = static_cast<int>(forwards.size());
  Actions actions = alternate(forwards, backwards, warmup);
  // Drops the last round's padding. Removing actions from a valid schedule cannot deadlock it.
  std::erase_if(actions, [&](const Action& action) { return action.micro_batch >= micro_batches; });
  return actions;
}

/// How many micro-batches have had each part of a stage's work.
struct Progress {
  int forwards = 0;
  int inputs = 0;
  int weights = 0;
};

/// Picks a rank's next action in the zero-bubble V schedule. Work that another rank waits for comes
/// first, and weight gradients fill the bubbles. Stage `s` holds at most `stages - s`
/// micro-batches, which bounds activation memory at about 1F1B's peak.
std::optional<Action> choose_in_v(const std::vector<Progress>& done, int rank, int micro_batches) {
  const int stages = static_cast<int>(done.size());
  const std::array own{stages - 1 - rank, rank};
  for (const int s : own) {
    const int arrived = s == 0 ? micro_batches : done[s - 1].forwards;
    const int next = done[s].forwards;
    if (next < arrived && next - done[s].weights < stages - s)
      return Action{Kind::kForward, s, next};
  }
  for (const int s : own) {
    const int arrived = s == stages - 1 ? done[s].forwards : done[s + 1].inputs;
    if (done[s].inputs < arrived) return Action{Kind::kBackwardInputs, s, done[s].inputs};
  }
  for (const int s : own) {
    if (done[s].weights < done[s].inputs) return Action{Kind::kBackwardWeights, s, done[s].weights};
  }
  return std::nullopt;
}

/// Builds the zero-bubble V schedule by simulating one action per tick, so it cannot deadlock.
std::vector<Actions> v_shaped_actions(int ranks, int micro_batches) {
  std::vector<Actions> actions(ranks);
  std::vector<Progress> done(size_t{2} * ranks);
  for (bool busy = true; busy;) {
    busy = false;
    const std::vector<Progress> before = done;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::optional<Action> action = choose_in_v(before, rank, micro_batches);
      if (!action) continue;
      Progress& progress = done[action->stage];
      progress.forwards += action->kind == Kind::kForward ? 1 : 0;
      progress.inputs += action->kind == Kind::kBackwardInputs ? 1 : 0;
      progress.weights += action->kind == Kind::kBackwardWeights ? 1 : 0;
      actions[rank].push_back(*action);
      busy = true;
    }
  }
  return actions;
}

/// The transfer of an action's input, or of its output, if that crosses ranks.
std::optional<Action> transfer_of(const Schedule& schedule, const Action& action, bool output) {
  if (action.kind == Kind::kBackwardWeights) return std::nullopt;
  const bool forward = action.kind == Kind::kForward;
  const int other = action.stage + (forward == output ? 1 : -1);
  if (other < 0 || other >= schedule.stages() ||
      schedule.rank_of_stage[other] == schedule.rank_of_stage[action.stage]) {
    return std::nullopt;
  }
  const Kind send = forward ? Kind::kSendActivation : Kind::kSendGradient;
  const Kind receive = forward ? Kind::kReceiveActivation : Kind::kReceiveGradient;
  return Action{output ? send : receive, action.stage, action.micro_batch};
}

/// A send follows the action that made its tensor. A receive starts one action before it is needed,
/// and never out of the sender's order, since messages on a channel are matched by order alone.
std::vector<Actions> with_transfers(const Schedule& schedule) {
  const int ranks = static_cast<int>(schedule.actions.size());
  // By receiver, sender, and whether it carries gradients.
  std::map<std::tuple<int, int, bool>, std::deque<Action>> channels;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Action& action : schedule.actions[rank]) {
      if (const auto send = transfer_of(schedule, action, true)) {
        const Action receive = send->counterpart();
        channels[{schedule.rank_of_stage[receive.stage], rank, send->moves_gradient()}].push_back(
            receive);
      }
    }
  }
  std::vector<Actions> result(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    std::set<Action> started;
    const auto start_receive_for = [&](const Action& action) {
      const auto receive = transfer_of(schedule, action, false);
      if (!receive || started.erase(*receive) > 0) return;
      const int sender = schedule.rank_of_stage[receive->counterpart().stage];
      auto& waiting = channels[{rank, sender, receive->moves_gradient()}];
      const auto found = std::ranges::find(waiting, *receive);
      started.insert(waiting.begin(), found);
      result[rank].insert(result[rank].end(), waiting.begin(), found + 1);
      waiting.erase(waiting.begin(), found + 1);
    };
    const Actions& computing = schedule.actions[rank];
    for (size_t i = 0; i < computing.size(); ++i) {
      if (i == 0) start_receive_for(computing[i]);
      if (i + 1 < computing.size()) start_receive_for(computing[i + 1]);
      result[rank].push_back(computing[i]);
      if (const auto send = transfer_of(schedule, computing[i], true))
        result[rank].push_back(*send);
    }
  }
  return result;
}

/// Returns the warm-up actions: those of micro-batch 0. The last stage comes first, as in backward,
/// where a tied weight's gradient ends on the first stage.
Actions first_of_each_kind(const Actions& computing) {
  Actions first;
  std::ranges::copy_if(computing, std::back_inserter(first),
                       [](const Action& action) { return action.micro_batch == 0; });
  std::ranges::stable_sort(first, std::greater(), &Action::stage);
  return first;
}

/// Adds the warm-up and the transfers to a schedule that has only compute actions.
Schedule completed(Schedule schedule) {
  std::ranges::transform(schedule.actions, std::back_inserter(schedule.warm_up),
                         first_of_each_kind);
  schedule.actions = with_transfers(schedule);
  return schedule;
}

}  // namespace

Action Action::counterpart() const {
  const Kind send = moves_gradient() ? Kind::kSendGradient : Kind::kSendActivation;
  const Kind receive = moves_gradient() ? Kind::kReceiveGradient : Kind::kReceiveActivation;
  return {sends() ? receive : send, stage + (sends() == moves_gradient() ? -1 : 1), micro_batch};
}

std::ostream& operator<<(std::ostream& out, const Action& action) {
  constexpr std::array kNames{"forward",         "backward",        "input backward",
                              "weight backward", "send activation", "receive activation",
                              "send gradient",   "receive gradient"};
  return out << kNames.at(static_cast<size_t>(action.kind)) << " " << action.micro_batch
             << " of stage " << action.stage;
}

Schedule make_schedule(ScheduleKind kind, int ranks, int stages_per_rank, int micro_batches) {
  const bool v_shaped = kind == ScheduleKind::kZeroBubbleV;
  const int stages = ranks * (v_shaped ? 2 : stages_per_rank);
  Schedule schedule{.micro_batches = micro_batches};
  for (int stage = 0; stage < stages; ++stage) {
    schedule.rank_of_stage.push_back(v_shaped ? std::min(stage, stages - 1 - stage)
                                              : stage % ranks);
  }
  if (v_shaped) schedule.actions = v_shaped_actions(ranks, micro_batches);
  for (int rank = 0; rank < ranks && !v_shaped; ++rank) {
    schedule.actions.push_back(looped_actions(kind, rank, ranks, stages_per_rank, micro_batches));
  }
  return completed(std::move(schedule));
}

Schedule forward_schedule(const Schedule& training, int micro_batches) {
  Schedule schedule{.micro_batches = micro_batches,
                    .rank_of_stage = training.rank_of_stage,
                    .actions = std::vector<Actions>(training.actions.size())};
  // Ranks that each run a whole stage ahead would fill their mailboxes, and wait for each other.
  constexpr int kRound = 32;
  for (int first = 0; first < micro_batches; first += kRound) {
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      for (int batch = first; batch < std::min(first + kRound, micro_batches); ++batch)
        schedule.actions[schedule.rank_of_stage[stage]].push_back({Kind::kForward, stage, batch});
    }
  }
  return completed(std::move(schedule));
}

}  // namespace meshtrain::parallel
