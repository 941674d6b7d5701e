#include <ATen/ops/add.h>
#include <sched.h>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "io/hash.h"
#include "parallel/comm/backends.h"
#include "parallel/comm/network.h"

namespace meshtrain::parallel {
namespace {

/// Gloo's own all-gather and reduce-scatter copy through temporary buffers, and take three to four
/// times as long as its sends. So both are made of sends.
class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)), rank_(backend_->getRank()), size_(backend_->getSize()) {}

  Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size_; ++step) {
      sends.push_back({.tensor = own, .peer = peer(step)});
      receives.push_back({.tensor = all[peer(-step)], .peer = peer(-step)});
    }
    Wait wait = post(sends, receives, next_tag("all-gather", own));
    all[rank_].copy_(own);
    return wait;
  }

  Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    const at::Tensor others = own.new_empty({size_ - 1, own.numel()});
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size_; ++step) {
      sends.push_back({.tensor = all[peer(step)], .peer = peer(step)});
      receives.push_back({.tensor = others[step - 1], .peer = peer(-step)});
    }
    return [wait = post(sends, receives, next_tag("reduce-scatter", own)), own, mine = all[rank_],
            others] {
      wait();
      // More than two terms of bfloat16 are rounded once, not after each addition.
      const bool widen = others.size(0) > 1 && own.scalar_type() == at::kBFloat16;
      at::Tensor sum = widen ? mine.to(at::kFloat) : own;
      at::add_out(sum, widen ? sum : mine, others[0]);
      for (int64_t i = 1; i < others.size(0); ++i) sum.add_(others[i]);
      if (widen) own.copy_(sum);
    };
  }

  Wait all_reduce(const at::Tensor& values) override {
    std::vector<at::Tensor> list{values};
    return [work = backend_->allreduce(list)] { work->wait(); };
  }

  Wait exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    return post(sends, receives, 0);
  }

 private:
  /// Ranks that disagree on a collective then wait and are reported, where one tag would have them
  /// take each other's bytes.
  int next_tag(std::string_view operation, const at::Tensor& own) {
    const uint64_t hash = io::hash(operation, (++collectives_ << 40U) ^ own.nbytes());
    return 1 + static_cast<int>(hash % INT32_MAX);
  }

  Wait post(const std::vector<Message>& sends, const std::vector<Message>& receives, int tag) {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const auto& [tensor, from] : receives) {
      std::vector<at::Tensor> list{tensor};
      works.push_back(backend_->recv(list, from, tag));
    }
    for (const auto& [tensor, to] : sends) {
      std::vector<at::Tensor> list{tensor};
      works.push_back(backend_->send(list, to, tag));
    }
    return [works] {
      for (const auto& work : works) work->wait();
    };
  }

  [[nodiscard]] int peer(int distance) const { return (rank_ + size_ + distance) % size_; }

  c10::intrusive_ptr<c10d::Backend> backend_;
  int rank_;
  int size_;
  uint64_t collectives_ = 0;
};

/// Threads that start meanwhile inherit a policy under which waking up takes no core from another.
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

/// Gloo by itself goes by the host's name, which may lead to loopback or to another network.
auto network_device(const LaunchEnvironment& launch) {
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

}  // namespace

MakeTransport gloo_backend(const LaunchEnvironment& launch) {
  return [device = network_device(launch)](const Membership& membership) {
    const auto options = c10d::ProcessGroupGloo::Options::create(membership.timeout);
    options->devices.push_back(device);
    options->threads = 1;
    return std::make_unique<GlooTransport>(c10::make_intrusive<c10d::ProcessGroupGloo>(
        membership.store, membership.rank, membership.size, options));
  };
}

}  // namespace meshtrain::parallel
