// What it costs to account for a step's time, as a line of JSON for bench/accounting.py.
//
//   accounting CONFIG [--section.key=value...]    on two ranks
//
// The cost is far below the noise of a step, so it cannot be seen by turning the ledger off.
// Instead a real step counts its charges, and then as many are timed without any work in them.

#include "trainer/accountant.h"

#include <algorithm>
#include <iostream>

#include "diagnostics/stopwatch.h"
#include "job/parse.h"
#include "job/resolve.h"
#include "parallel/parallel.h"
#include "trainer/hardware.h"
#include "trainer/micro_batches.h"

namespace {

using namespace meshtrain;
using parallel::Part;

constexpr int kRanks = 2;

/// The CPU's stream, with a count of the times that it was asked for.
class CountingStream final : public device::Stream {
 public:
  Event record() override { return host_->record(); }
  void wait(const Event& event) override { host_->wait(event); }
  void run(const device::Accesses& accesses, c10::function_ref<void()> enqueue) override {
    host_->run(accesses, enqueue);
  }
  Event record_time() override {
    ++times;
    return host_->record_time();
  }
  bool has_passed(const Event& time) override { return host_->has_passed(time); }
  double seconds_between(const Event& first_time, const Event& last_time) override {
    return host_->seconds_between(first_time, last_time);
  }

  int64_t times = 0;

 private:
  std::shared_ptr<device::Stream> host_ = device::Streams::of(at::kCPU).compute;
};

double median_seconds(const std::function<void()>& work) {
  std::vector<double> seconds(501);
  for (double& one : seconds) {
    const Stopwatch watch;
    work();
    one = watch.seconds();
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

void measure(const job::StepSpec& spec, const parallel::LaunchEnvironment& launch) {
  const auto stream = std::make_shared<CountingStream>();
  device::Streams streams = device::Streams::of(at::kCPU);
  streams.compute = stream;
  const parallel::Meeting meeting = parallel::meet(launch, {}, at::kCPU);
  parallel::World world(launch.rank, kRanks, meeting.connect, streams);
  const parallel::Group control = world.control_group("bench");
  trainer::ParallelModel model(
      spec, world, trainer::set_up_hardware(spec, at::kCPU, kRanks, control, {}).compute);
  trainer::Optimizer optimizer(model);
  trainer::Accountant accountant(model, optimizer);
  model.sharded().initialize(0);
  const data::Batch batch =
      data::Batch::read(trainer::training_batch(spec, launch.rank),
                        [](int64_t, std::span<int64_t> ids) { std::ranges::fill(ids, 1); });

  const parallel::Ledger& ledger = world.ledger();
  accountant.start();
  optimizer.step(1, 1e-3, model.forward_backward(batch));
  std::ignore = accountant.end_logged_step(1);
  const int64_t charges = stream->times / 2;
  const double of_step = median_seconds([&] {
    for (const Part part : {Part::kData, Part::kOptimizer, Part::kCompute}) {
      ledger.enter(Part::kOther);
      ledger.enter(part);
    }
    for (int64_t i = 0; i < charges; ++i) ledger.charge(Part::kData, [] {});
    ledger.settle();
  });
  const double of_line = median_seconds([&] {
    report::Row row;
    if (const auto costs = accountant.end_logged_step(1)) costs->append_to(row);
  });
  if (launch.rank == 0) {
    std::cout << concat(R"({"charges": )", charges, R"(, "step": )", of_step, R"(, "line": )",
                        of_line, "}\n");
  }
  control.barrier();
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> arguments(argv, argv + argc);
  const auto launch = parallel::LaunchEnvironment::read();
  if (!launch) {
    const parallel::Outcome outcome = parallel::launch_ranks(kRanks, arguments);
    std::cerr << outcome.error;
    return outcome.status;
  }
  const std::vector<job::Override> overrides = job::extract_overrides(arguments);
  measure(job::resolve_step(job::load_config(arguments.at(1), overrides), kRanks), *launch);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
