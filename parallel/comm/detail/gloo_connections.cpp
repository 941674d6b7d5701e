#include "parallel/comm/detail/gloo_connections.h"

#include <sched.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "diagnostics/stopwatch.h"
#include "diagnostics/text.h"
#include "parallel/comm/detail/tree.h"
#include "parallel/comm/network.h"

namespace meshtrain::parallel {
namespace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

/// Threads started in this scope inherit SCHED_BATCH, so they do not preempt others on waking.
class UnhurriedThreads {
 public:
  UnhurriedThreads() {
    if (was_usual_) set_policy(SCHED_BATCH);
  }
  UnhurriedThreads(const UnhurriedThreads&) = delete;
  UnhurriedThreads& operator=(const UnhurriedThreads&) = delete;
  ~UnhurriedThreads() {
    if (was_usual_) set_policy(SCHED_OTHER);
  }

 private:
  static void set_policy(int policy) {
    const sched_param no_priority{};
    ::sched_setscheduler(0, policy, &no_priority);
  }

  bool was_usual_ = ::sched_getscheduler(0) == SCHED_OTHER;
};

/// Gloo has one type of exception for all failures, so the clock tells which one was a timeout.
Wait wait_for(Works works, std::chrono::seconds timeout, bool work_has_timeout) {
  return [works = std::move(works), timeout, work_has_timeout, since_start = Stopwatch()] {
    const Stopwatch waiting = work_has_timeout ? since_start : Stopwatch();
    try {
      for (const auto& work : works) work_has_timeout ? work->wait() : work->wait(timeout);
    } catch (const std::runtime_error&) {
      if (waiting.seconds() < static_cast<double>(timeout.count())) throw;
      throw TimedOut(concat("another rank did not answer within ", timeout.count(), " s"));
    }
  };
}

}  // namespace

// Gloo by itself goes by the host's name, which may lead to loopback or to another network.
GlooDevice make_gloo_device(const LaunchEnvironment& launch) {
  using Gloo = c10d::ProcessGroupGloo;
  // The device's thread spins while a sender holds a connection's lock. If it took the sender's
  // core, it would spin away its whole time slice.
  const UnhurriedThreads unhurried;
  if (const std::string names = process_variable("GLOO_SOCKET_IFNAME"); !names.empty()) {
    return Gloo::createDeviceForInterface(names.substr(0, names.find(',')));
  }
  if (is_loopback(launch.master_address)) {
    return Gloo::createDeviceForHostname("127.0.0.1");
  }
  const std::optional<std::string> own = own_address_towards(launch.master_address);
  return own ? Gloo::createDeviceForHostname(*own) : Gloo::createDefaultDevice();
}

GlooConnections::GlooConnections(Membership membership, GlooDevice device)
    : membership_(std::move(membership)), device_(std::move(device)) {
  if (is_full_mesh()) {
    mesh_ = connect(membership_.store, rank(), size());
    return;
  }
  std::set<int> neighbours{peer(-1), peer(1)};
  for (const int child : tree_children(rank(), size())) neighbours.insert(child);
  if (rank() > 0) neighbours.insert(tree_parent(rank()));
  connect_pairs(neighbours);
}

GlooConnections::~GlooConnections() = default;

GlooConnections::Backend GlooConnections::connect(const Store& store, int index, int count) const {
  const auto options = c10d::ProcessGroupGloo::Options::create(membership_.connect_timeout);
  options->devices.push_back(device_);
  options->threads = 1;
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, index, count, options);
}

// Connecting blocks, so all ranks go through the pairs in one order. In this one, every other pair
// of a ring connects at the same time.
void GlooConnections::connect_pairs(const std::set<int>& peers) {
  std::vector<int> missing;
  std::ranges::copy_if(peers, std::back_inserter(missing),
                       [&](int other) { return other != rank() && !pairs_.contains(other); });
  std::ranges::sort(missing, {}, [&](int other) {
    const int low = std::min(rank(), other);
    const int distance = std::abs(rank() - other);
    return std::tuple(distance, low / distance % 2, low);
  });
  for (const int other : missing) {
    const std::string name = concat(std::min(rank(), other), "-", std::max(rank(), other));
    pairs_[other] = connect(c10::make_intrusive<c10d::PrefixStore>(name, membership_.store),
                            rank() < other ? 0 : 1, 2);
  }
}

Wait GlooConnections::post(const std::vector<Message>& sends, const std::vector<Message>& receives,
                           int tag, std::chrono::seconds timeout) {
  const std::scoped_lock lock(mutex_);
  if (!is_full_mesh()) {
    std::set<int> peers;
    for (const Message& message : sends) peers.insert(message.peer);
    for (const Message& message : receives) peers.insert(message.peer);
    connect_pairs(peers);
  }
  const auto route_to = [&](int other) {
    return is_full_mesh() ? std::pair(mesh_.get(), other)
                          : std::pair(pairs_.at(other).get(), other < rank() ? 0 : 1);
  };
  Works works;
  for (const auto& [tensor, from] : receives) {
    std::vector<at::Tensor> list{tensor};
    const auto [backend, index] = route_to(from);
    works.push_back(backend->recv(list, index, tag));
  }
  for (const auto& [tensor, to] : sends) {
    std::vector<at::Tensor> list{tensor};
    const auto [backend, index] = route_to(to);
    works.push_back(backend->send(list, index, tag));
  }
  return wait_for(std::move(works), timeout, /*work_has_timeout=*/false);
}

Wait GlooConnections::all_reduce(const at::Tensor& values, std::chrono::seconds timeout) {
  std::vector<at::Tensor> list{values};
  c10d::AllreduceOptions options;
  options.timeout = timeout;
  return wait_for({mesh_->allreduce(list, options)}, timeout, /*work_has_timeout=*/true);
}

}  // namespace meshtrain::parallel
