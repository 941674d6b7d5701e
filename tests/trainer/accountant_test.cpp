#include "trainer/accountant.h"

#include <ATen/ops/zeros.h>

#include <thread>

#include "tests/support/parity.h"
#include "tests/support/ranks.h"
#include "tests/support/stream_checker.h"

// A delay is a sleep, so it gives a part a lower bound that no load of the machine can break.
namespace meshtrain::test {
namespace {

using parallel::Part;

constexpr double kDelay = 0.5;

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

/// Where the next operation of some groups is held up, once.
struct Holdup {
  enum class Where : uint8_t { kNowhere, kAtStart, kOnArrival };

  void meet(const std::string& group, Where here) {
    if (where != here || !group.starts_with(groups)) return;
    where = Where::kNowhere;
    sleep_seconds(kDelay);
  }
  WrapTransport wrap();

  std::string groups;
  Where where = Where::kNowhere;
};

class HeldUpTransport final : public parallel::Transport {
 public:
  HeldUpTransport(std::unique_ptr<Transport> inner, std::string group, Holdup& holdup)
      : inner_(std::move(inner)), group_(std::move(group)), holdup_(&holdup) {}

  parallel::Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    return held_up([&] { return inner_->all_gather(all, own); });
  }
  parallel::Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    return held_up([&] { return inner_->reduce_scatter(own, all); });
  }
  parallel::Wait all_reduce(const at::Tensor& values) override {
    return held_up([&] { return inner_->all_reduce(values); });
  }
  parallel::Wait exchange(const std::vector<parallel::Message>& sends,
                          const std::vector<parallel::Message>& receives) override {
    return held_up([&] { return inner_->exchange(sends, receives); });
  }

 private:
  parallel::Wait held_up(const std::function<parallel::Wait()>& start) {
    holdup_->meet(group_, Holdup::Where::kAtStart);
    return [this, wait = start()] {
      wait();
      holdup_->meet(group_, Holdup::Where::kOnArrival);
    };
  }

  std::unique_ptr<Transport> inner_;
  std::string group_;
  Holdup* holdup_;
};

WrapTransport Holdup::wrap() {
  return [this](std::unique_ptr<parallel::Transport> inner, const std::string& group) {
    return std::make_unique<HeldUpTransport>(std::move(inner), group, *this);
  };
}

/// Steps with a line each, which are charged as the trainer charges them.
class AccountedSteps {
 public:
  AccountedSteps(const MakeWorld& make_world, const std::string& layout, const std::string& flags)
      : world(make_world(holdup.wrap())),
        model(small_step(layout, flags), world, at::kFloat),
        optimizer_(model),
        accountant_(model, optimizer_) {
    model.sharded().initialize(1);
    accountant_.start();
    step();
  }

  std::optional<report::Costs> step(double more_compute = 0) {
    const data::Batch batch = batch_of(model, random_samples(model.spec(), ++number_));
    world.ledger().enter(Part::kCompute);
    sleep_seconds(more_compute);
    const report::Stats stats = model.forward_backward(batch);
    world.ledger().settle();
    world.ledger().enter(Part::kOptimizer);
    optimizer_.step(number_, 1e-3, stats);
    return accountant_.end_logged_step(stats.tokens);
  }

  Holdup holdup;
  parallel::World world;
  trainer::ParallelModel model;

 private:
  trainer::Optimizer optimizer_;
  trainer::Accountant accountant_;
  int64_t number_ = 0;
};

/// A part that was counted twice would leave another below zero.
void expect_counted_once(const report::Costs& costs) {
  for (const report::RankCosts& stage : costs.stages) {
    EXPECT_NEAR(stage.times.total() / costs.step_seconds(), 1, 0.02);
    EXPECT_GE(std::ranges::min(stage.times.seconds), -1e-9);
  }
}

TEST(Accountant, ShowsADelayOfAnAxisInThatAxisAndNamesTheRankThatCausesIt) {
  struct Case {
    const char* layout;
    const char* flags;
    const char* groups;
    Part part;
  };
  on_ranks_with_worlds(2, [](const MakeWorld& make_world) {
    for (const auto& [layout, flags, groups, part] :
         {Case{"fsdp=2", "", "fsdp", Part::kFsdp},
          {"ddp=2", "", "replicas", Part::kDdp},
          {"tp=2", "", "tp", Part::kTp},
          {"cp=2", "", "cp", Part::kCp},
          {"fsdp=2,ep=2", "--model.name=mixtral", "ep", Part::kEp},
          {"pp=2", "", "pp gradients", Part::kPp},
          {"fsdp=2", "--optimizer.name=Muon", "matrix shards", Part::kOptimizer}}) {
      SCOPED_TRACE(groups);
      AccountedSteps run(make_world, layout, flags);
      if (run.world.rank() == 1) run.holdup = {.groups = groups, .where = Holdup::Where::kAtStart};
      const std::optional<report::Costs> costs = run.step();
      if (!costs) continue;
      expect_counted_once(*costs);
      EXPECT_GE(costs->stages.back().times[part], kDelay);
      EXPECT_EQ(costs->slowest_rank, 1);
    }
  });
}

TEST(Accountant, ShowsASlowRankAsComputeAndNotAsTheWaitsOfTheOthers) {
  on_ranks_with_worlds(4, [](const MakeWorld& make_world) {
    AccountedSteps run(make_world, "fsdp=2,tp=2", "");
    const std::optional<report::Costs> costs = run.step(run.world.rank() == 2 ? kDelay : 0);
    if (!costs) return;
    expect_counted_once(*costs);
    EXPECT_GE(costs->run.times[Part::kCompute], kDelay);
    EXPECT_EQ(costs->slowest_rank, 2);
  });
}

TEST(Accountant, TellsALateStageFromASlowTransfer) {
  on_ranks_with_worlds(2, [](const MakeWorld& make_world) {
    AccountedSteps run(make_world, "pp=2", "--model.tie_embeddings");
    const bool is_first = run.world.rank() == 0;
    const std::optional<report::Costs> late = run.step(is_first ? 2 * kDelay : 0);
    if (!is_first) run.holdup = {.groups = "pp activations", .where = Holdup::Where::kOnArrival};
    const std::optional<report::Costs> slow = run.step();
    if (!late || !slow) return;
    expect_counted_once(*late);
    EXPECT_GT(late->stages[1].times[Part::kBubble], late->stages[1].times[Part::kPp]);
    EXPECT_GT(late->stages[1].times[Part::kBubble], kDelay);
    expect_counted_once(*slow);
    EXPECT_GE(slow->stages[1].times[Part::kPp], kDelay);
  });
}

TEST(Ledger, BooksAStreamsWaitOnlyOnceTheStreamHasPassedIt) {
  on_ranks_with_worlds(2, [](const MakeWorld& make_world) {
    const StreamChecker checker;
    Holdup holdup{.groups = "tp", .where = Holdup::Where::kOnArrival};
    parallel::World world = make_world(holdup.wrap(), checker.streams());
    const parallel::Group group = world.everyone("tp");
    const parallel::Ledger& ledger = world.ledger();
    ledger.enter(Part::kCompute);
    group.all_reduce(at::zeros({4}))();
    EXPECT_EQ(ledger.take()[Part::kTp], 0);
    checker.synchronize();
    EXPECT_GE(ledger.take()[Part::kTp], kDelay);
    ledger.stop();
    std::ignore = ledger.take();
    group.all_reduce(at::zeros({4}))();
    checker.synchronize();
    EXPECT_EQ(ledger.take().total(), 0);
    world.control_group("end").barrier();
  });
}

}  // namespace
}  // namespace meshtrain::test
