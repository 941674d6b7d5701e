#include "parallel/pipeline/schedule.h"

#include "diagnostics/text.h"
#include "parallel/context/context_parallel.h"
#include "parallel/pipeline/partition.h"
#include "parallel/pipeline/simulator.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using parallel::Action;
using parallel::make_schedule;
using parallel::Schedule;
using parallel::ScheduleKind;
using parallel::simulate;
using parallel::Simulation;

void expect_sound_schedules(int ranks, int batches) {
  SCOPED_TRACE(concat(ranks, " ranks, ", batches, " micro-batches"));
  const double known = (ranks - 1.0) / (batches + ranks - 1);
  const Simulation gpipe = simulate(make_schedule(ScheduleKind::kGPipe, ranks, 1, batches));
  const Simulation plain = simulate(make_schedule(ScheduleKind::k1F1B, ranks, 1, batches));
  const Simulation interleaved =
      simulate(make_schedule(ScheduleKind::kInterleaved1F1B, ranks, 2, batches));
  const Simulation v = simulate(make_schedule(ScheduleKind::kZeroBubbleV, ranks, 2, batches));
  EXPECT_NEAR(gpipe.bubble, known, 1e-12);
  EXPECT_NEAR(plain.bubble, known, 1e-12);
  EXPECT_EQ(gpipe.most_held, batches);
  EXPECT_EQ(plain.most_held, std::min(ranks, batches));
  EXPECT_LE(v.most_held, (2 * ranks) + 1);
  if (batches < ranks) return;
  EXPECT_LT(interleaved.bubble, known - 1e-9);
  EXPECT_LT(v.bubble, interleaved.bubble);
}

TEST(Schedules, NeverDeadlockAndHaveTheirKnownBubbles) {
  for (int ranks = 2; ranks <= 16; ++ranks) {
    for (int batches = 1; batches <= 64 && !HasFailure(); ++batches)
      expect_sound_schedules(ranks, batches);
  }
}

void expect_the_warm_up_to_prevent_deadlock(Schedule schedule) {
  constexpr auto kOnAGpu = parallel::FirstLaunch::kWaitsForTransfers;
  EXPECT_NO_THROW(simulate(schedule, kOnAGpu));
  // The simulator misses the backwards only once it has found no deadlock.
  EXPECT_TRUE(fails(
      [&] { simulate(parallel::forward_schedule(schedule, schedule.micro_batches), kOnAGpu); },
      {"once on each stage"}));
  if (schedule.micro_batches > 1) return;
  schedule.warm_up.clear();
  EXPECT_TRUE(fails([&] { simulate(schedule, kOnAGpu); }, {"deadlock"}));
}

TEST(Schedules, NeverDeadlockWhereAKernelsFirstLaunchBlocks) {
  for (int ranks = 2; ranks <= 8; ++ranks) {
    for (int batches = 1; batches <= 17 && !HasFailure(); ++batches) {
      SCOPED_TRACE(concat(ranks, " ranks, ", batches, " micro-batches"));
      for (const auto& [kind, stages] : {std::pair{ScheduleKind::kGPipe, 1},
                                         {ScheduleKind::k1F1B, 1},
                                         {ScheduleKind::kInterleaved1F1B, 2},
                                         {ScheduleKind::kInterleaved1F1B, 3},
                                         {ScheduleKind::kZeroBubbleV, 2}}) {
        expect_the_warm_up_to_prevent_deadlock(make_schedule(kind, ranks, stages, batches));
      }
    }
  }
}

TEST(Schedules, MoreStagesPerRankShrinkTheInterleavedBubble) {
  for (int chunks = 1; chunks <= 5; ++chunks) {
    EXPECT_NEAR(simulate(make_schedule(ScheduleKind::kInterleaved1F1B, 4, chunks, 8)).bubble,
                3.0 / ((8 * chunks) + 3), 1e-12);
    EXPECT_GT(simulate(make_schedule(ScheduleKind::kInterleaved1F1B, 3, chunks, 7)).bubble, 0);
  }
}

TEST(Simulator, FindsDeadlocksMisorderedMessagesAndMissingWork) {
  const auto spoiled = [](int rank, Action first, Action second) {
    Schedule schedule = make_schedule(ScheduleKind::k1F1B, 2, 1, 2);
    auto& actions = schedule.actions[rank];
    std::iter_swap(std::ranges::find(actions, first), std::ranges::find(actions, second));
    return [schedule] { simulate(schedule); };
  };
  using Kind = Action::Kind;
  EXPECT_TRUE(fails(spoiled(0, {Kind::kForward, 0, 0}, {Kind::kBackward, 0, 0}), {"deadlock"}));
  EXPECT_TRUE(fails(spoiled(1, {Kind::kReceiveActivation, 1, 0}, {Kind::kReceiveActivation, 1, 1}),
                    {"order"}));
  EXPECT_TRUE(fails(
      [] { simulate(parallel::forward_schedule(make_schedule(ScheduleKind::k1F1B, 2, 1, 2), 2)); },
      {"once on each stage"}));
}

TEST(Partition, BalancesByCostWithTheHeadIncluded) {
  using Ranges = std::vector<parallel::UnitRange>;
  EXPECT_EQ(parallel::partition_by_cost({0, 2, 2, 2, 2, 2, 2, 8}, 2), (Ranges{{0, 6}, {6, 8}}));
  EXPECT_EQ(parallel::partition_by_cost({0, 2, 2, 2, 2, 2, 1}, 3),
            (Ranges{{0, 3}, {3, 5}, {5, 7}}));
  EXPECT_EQ(parallel::partition_by_cost({0, 2, 9}, 3), (Ranges{{0, 1}, {1, 2}, {2, 3}}));
}

TEST(ContextPositions, GiveEachRankTheSameCausalWork) {
  for (int index = 0; index < 3; ++index) {
    const at::Tensor positions = parallel::context_positions(24, index, 3);
    EXPECT_EQ(positions.size(0), 8);
    EXPECT_EQ(positions.sum().item<int64_t>(), 23 * 24 / 2 / 3);
  }
}

}  // namespace
}  // namespace meshtrain::test
