#include <ATen/ops/add.h>
#include <c10/core/thread_pool.h>

#include <future>

#include "io/hash.h"
#include "parallel/comm/detail/gloo_connections.h"

namespace meshtrain::parallel {
namespace {

/// Gloo's own all-gather and reduce-scatter copy through temporary buffers, and take three to four
/// times as long as its sends. So both kinds of transport make them of sends.
class GlooTransport : public Transport {
 public:
  GlooTransport(const Membership& membership, const GlooDevice& device)
      : connections_(membership, device), timeout_(membership.timeout) {}

  Wait exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    return connections_.post(sends, receives, 0, timeout_);
  }
  void set_timeout(std::chrono::seconds timeout) override { timeout_ = timeout; }

 protected:
  /// Hashes the collective's kind, sequence number and size into a tag. Mismatched collectives then
  /// time out and are reported, instead of receiving each other's data.
  int next_tag(std::string_view operation, const at::Tensor& own) {
    const uint64_t hash = io::hash(operation, (++collectives_ << 40U) ^ own.nbytes());
    return 1 + static_cast<int>(hash % INT32_MAX);
  }

  Wait post(const std::vector<Message>& sends, const std::vector<Message>& receives, int tag) {
    return connections_.post(sends, receives, tag, timeout_);
  }
  Wait gloos_all_reduce(const at::Tensor& values) {
    return connections_.all_reduce(values, timeout_);
  }
  [[nodiscard]] int size() const { return connections_.size(); }
  [[nodiscard]] int peer(int distance) const { return connections_.peer(distance); }

 private:
  GlooConnections connections_;
  std::atomic<std::chrono::seconds> timeout_;
  uint64_t collectives_ = 0;
};

/// Each rank sends straight to each other one.
class FullMeshTransport final : public GlooTransport {
 public:
  using GlooTransport::GlooTransport;

  Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size(); ++step) {
      sends.push_back({.tensor = own, .peer = peer(step)});
      receives.push_back({.tensor = all[peer(-step)], .peer = peer(-step)});
    }
    Wait wait = post(sends, receives, next_tag("all-gather", own));
    all[peer(0)].copy_(own);
    return wait;
  }

  Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    const at::Tensor others = own.new_empty({size() - 1, own.numel()});
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size(); ++step) {
      sends.push_back({.tensor = all[peer(step)], .peer = peer(step)});
      receives.push_back({.tensor = others[step - 1], .peer = peer(-step)});
    }
    return [wait = post(sends, receives, next_tag("reduce-scatter", own)), own, mine = all[peer(0)],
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

  Wait all_reduce(const at::Tensor& values) override { return gloos_all_reduce(values); }
};

/// Ring collectives (Patarasuk and Yuan 2009), which send as many bytes but only to a neighbour.
/// Each hop needs the one before, so a thread takes them while the caller computes.
class RingTransport final : public GlooTransport {
 public:
  using GlooTransport::GlooTransport;

  Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    return in_background([this, all, own, tag = next_tag("all-gather", own)] {
      all[peer(0)].copy_(own);
      gather_pieces(all.unbind(), tag);
    });
  }

  Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    return in_background([this, all, own, tag = next_tag("reduce-scatter", own)] {
      own.copy_(sum_own_piece(all.unbind(), tag));
    });
  }

  Wait all_reduce(const at::Tensor& values) override {
    return in_background([this, values, tag = next_tag("all-reduce", values)] {
      const Pieces pieces = values.tensor_split(size());
      pieces[peer(0)].copy_(sum_own_piece(pieces, tag));
      gather_pieces(pieces, tag);
    });
  }

 private:
  using Pieces = std::vector<at::Tensor>;

  Wait in_background(std::function<void()> work) {
    const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
    thread_.run([task] { (*task)(); });
    return [done = task->get_future().share()] { done.get(); };
  }

  void hop(const at::Tensor& outgoing, const at::Tensor& incoming, int tag) {
    const auto unless_empty = [](const at::Tensor& tensor, int other) {
      return std::vector<Message>(tensor.numel() > 0 ? 1 : 0, {.tensor = tensor, .peer = other});
    };
    post(unless_empty(outgoing, peer(1)), unless_empty(incoming, peer(-1)), tag)();
  }

  void gather_pieces(const Pieces& pieces, int tag) {
    for (int step = 1; step < size(); ++step) hop(pieces[peer(1 - step)], pieces[peer(-step)], tag);
  }

  /// Partial sums of bfloat16 travel as float32, so that they are rounded once.
  at::Tensor sum_own_piece(const Pieces& pieces, int tag) {
    const at::Tensor& first = pieces[peer(-1)];
    at::Tensor sum = first.scalar_type() == at::kBFloat16 ? first.to(at::kFloat) : first;
    for (int step = 2; step <= size(); ++step) {
      const at::Tensor& term = pieces[peer(-step)];
      const at::Tensor incoming = sum.new_empty(term.sizes());
      hop(sum, incoming, tag);
      sum = incoming.add_(term);
    }
    return sum;
  }

  c10::ThreadPool thread_{1};
};

}  // namespace

MakeTransport gloo_backend(const LaunchEnvironment& launch) {
  return [device = make_gloo_device(launch)](
             const Membership& membership) -> std::unique_ptr<Transport> {
    if (membership.size > membership.largest_full_mesh) {
      return std::make_unique<RingTransport>(membership, device);
    }
    return std::make_unique<FullMeshTransport>(membership, device);
  };
}

}  // namespace meshtrain::parallel
