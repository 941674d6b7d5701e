#include "tests/support/ranks.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "device/threads.h"
#include "diagnostics/error.h"
#include "io/hash.h"
#include "parallel/launch/launcher.h"
#include "parallel/launch/rendezvous.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using parallel::Message;
using parallel::Transport;
using parallel::Wait;
using Tensors = std::vector<at::Tensor>;

constexpr unsigned kSecondsToLive = 280;

class LateTransport final : public Transport {
 public:
  LateTransport(std::unique_ptr<Transport> inner, uint64_t seed)
      : inner_(std::move(inner)), random_(seed) {}

  Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    return delay({own}, {all},
                 [&](auto& in, auto& out) { return inner_->all_gather(out[0], in[0]); });
  }
  Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    return delay({all}, {own},
                 [&](auto& in, auto& out) { return inner_->reduce_scatter(out[0], in[0]); });
  }
  Wait all_reduce(const at::Tensor& values) override {
    return delay({}, {values}, [&](auto&, auto& out) { return inner_->all_reduce(out[0]); });
  }
  Wait exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    return delay(tensors_of(sends), tensors_of(receives), [&](auto& in, auto& out) {
      return inner_->exchange(with_tensors(sends, in), with_tensors(receives, out));
    });
  }

 private:
  static Tensors tensors_of(const std::vector<Message>& messages) {
    Tensors tensors(messages.size());
    std::ranges::transform(messages, tensors.begin(), &Message::tensor);
    return tensors;
  }
  static std::vector<Message> with_tensors(std::vector<Message> messages, const Tensors& tensors) {
    for (size_t i = 0; i < messages.size(); ++i) messages[i].tensor = tensors[i];
    return messages;
  }
  static Tensors clones(Tensors tensors) {
    for (at::Tensor& tensor : tensors) tensor = tensor.clone();
    return tensors;
  }
  static void expect_untouched(const Tensors& now, const Tensors& before) {
    for (size_t i = 0; i < now.size(); ++i) {
      if (std::memcmp(now[i].data_ptr(), before[i].data_ptr(), now[i].nbytes()) != 0) {
        throw std::logic_error("a buffer was written while its operation was in flight");
      }
    }
  }

  Wait delay(const Tensors& inputs, const Tensors& outputs,
             const std::function<Wait(const Tensors&, const Tensors&)>& start) {
    const Tensors sent = clones(inputs);
    const Tensors results = clones(outputs);
    const Wait wait = start(sent, results);
    for (const at::Tensor& output : outputs) output.fill_(output.is_floating_point() ? NAN : 1);
    const std::chrono::microseconds lateness(random_() % 500);
    return [=, poison = clones(outputs)] {
      std::this_thread::sleep_for(lateness);
      wait();
      expect_untouched(inputs, sent);
      expect_untouched(outputs, poison);
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].copy_(results[i]);
    };
  }

  std::unique_ptr<Transport> inner_;
  std::mt19937_64 random_;
};

constexpr std::chrono::seconds kDefaultPatience(60);
/// A rank reports a skip to its launcher as an error that starts with this.
constexpr const char* kRankSkipped = "skipped: ";

[[noreturn]] void run_as_rank(const parallel::LaunchEnvironment& launch,
                              std::chrono::seconds patience,
                              const std::function<void(const parallel::Meeting&)>& body,
                              LocalTransport local) {
  ::alarm(kSecondsToLive);
  device::set_thread_count(1);
  const parallel::Meeting meeting =
      parallel::meet(launch, {.connect = kDefaultPatience, .operation = patience}, at::kCPU, local);
  std::string failure;
  parallel::Blame blame = parallel::Blame::kOwn;
  try {
    body(meeting);
    parallel::World world(meeting.rank, meeting.size, meeting.connect);
    if (!testing::Test::HasFailure()) world.control_group("end").barrier();
  } catch (const std::exception& error) {
    failure = error.what();
    if (dynamic_cast<const PeerError*>(&error) != nullptr) blame = parallel::Blame::kPeer;
  }
  if (testing::Test::HasFailure()) {
    failure = "an expectation failed";
    blame = parallel::Blame::kOwn;
  }
  // The barrier above has shown that no other rank failed, so a skip cannot hide a failure.
  if (failure.empty() && testing::Test::IsSkipped()) {
    failure = kRankSkipped + skip_message(*testing::UnitTest::GetInstance()->current_test_info());
  }
  std::cout.flush();
  if (!failure.empty()) parallel::report_to_launcher(failure, blame);
  std::_Exit(failure.empty() ? 0 : 1);
}

}  // namespace

void on_ranks_that_meet(int count, std::chrono::seconds patience,
                        const std::function<void(const parallel::Meeting&)>& body,
                        LocalTransport local) {
  if (const auto launch = parallel::LaunchEnvironment::read())
    run_as_rank(*launch, patience, body, local);
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const parallel::Outcome outcome = parallel::launch_ranks(
      count, {"rank", "--gtest_brief=1",
              concat("--gtest_filter=", test.test_suite_name(), ".", test.name())});
  const size_t skipped = outcome.error.find(kRankSkipped);
  if (skipped != std::string::npos)
    GTEST_SKIP() << outcome.error.substr(skipped + std::strlen(kRankSkipped));
  EXPECT_EQ(outcome.status, 0) << outcome.error;
}

void on_ranks_with_worlds(int count, const std::function<void(const MakeWorld&)>& body,
                          LocalTransport local) {
  if (count == 1) {
    body(MakeWorld([](const WrapTransport&, const device::Streams&) { return parallel::World(); }));
    return;
  }
  on_ranks_that_meet(
      count, kDefaultPatience,
      [&](const parallel::Meeting& meeting) {
        int worlds = 0;
        body(MakeWorld([&](const WrapTransport& wrap, const device::Streams& streams) {
          const auto connect = [&meeting, wrap, id = worlds++](const std::string& name, int rank,
                                                               int size, parallel::GroupKind kind) {
            auto transport = meeting.connect(concat(name, "#", id), rank, size, kind);
            return wrap ? wrap(std::move(transport), concat(name, rank)) : std::move(transport);
          };
          return parallel::World(meeting.rank, meeting.size, connect, streams);
        }));
      },
      local);
}

void on_ranks(int count, const std::function<void(parallel::World&)>& body, LocalTransport local) {
  on_ranks_with_worlds(
      count,
      [&](const MakeWorld& make_world) {
        parallel::World world = make_world({});
        body(world);
        if (!testing::Test::HasFailure()) world.everyone("end").barrier();
      },
      local);
}

WrapTransport late_and_poisoned(uint64_t seed) {
  return [seed](std::unique_ptr<Transport> inner, const std::string& group) {
    return std::make_unique<LateTransport>(std::move(inner), io::hash(group, seed));
  };
}

}  // namespace meshtrain::test
