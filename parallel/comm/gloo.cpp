#include "parallel/comm/detail/gloo_connections.h"
#include "parallel/comm/detail/sending_transport.h"

namespace meshtrain::parallel {
namespace {

class GlooTransport : public SendingTransport {
 public:
  GlooTransport(const Membership& membership, const GlooDevice& device)
      : SendingTransport(membership), connections_(membership, device) {}

  Wait all_reduce(const at::Tensor& values) override {
    return connections_.all_reduce(values, timeout());
  }

 protected:
  Wait post(const std::vector<Message>& sends, const std::vector<Message>& receives,
            int tag) override {
    return connections_.post(sends, receives, tag, timeout());
  }

 private:
  GlooConnections connections_;
};

/// Ring collectives (Patarasuk and Yuan 2009), which send as many bytes but only to a neighbour.
/// Each hop needs the one before, so a thread takes them while the caller computes.
class RingTransport final : public GlooTransport {
 public:
  using GlooTransport::GlooTransport;

  Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    return run_in_background(thread_, [this, all, own, tag = next_tag("all-gather", own)] {
      all[peer(0)].copy_(own);
      gather_pieces(all.unbind(), tag);
    });
  }

  Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    return run_in_background(thread_, [this, all, own, tag = next_tag("reduce-scatter", own)] {
      own.copy_(sum_own_piece(all.unbind(), tag));
    });
  }

  Wait all_reduce(const at::Tensor& values) override {
    return run_in_background(thread_, [this, values, tag = next_tag("all-reduce", values)] {
      const Pieces pieces = values.tensor_split(size());
      pieces[peer(0)].copy_(sum_own_piece(pieces, tag));
      gather_pieces(pieces, tag);
    });
  }

 private:
  using Pieces = std::vector<at::Tensor>;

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
    return std::make_unique<GlooTransport>(membership, device);
  };
}

}  // namespace meshtrain::parallel
