#include "parallel/tensor/sequence_parallel.h"

namespace meshtrain::parallel {
namespace {

/// Sequence parallelism (Korthikanti et al. 2022). A micro-batch's tokens are split as one list,
/// not sample by sample: norms and residuals treat each token alone, and a rank's share is then
/// contiguous.
class GroupExchange : public nn::TokenExchange {
 public:
  explicit GroupExchange(Group group) : group_(std::move(group)) {}

  [[nodiscard]] at::Tensor gather(const at::Tensor& own_rows) const override {
    return group_.stack(own_rows).flatten(0, 1);
  }

  [[nodiscard]] std::function<at::Tensor()> start_sum(const at::Tensor& all_rows) const override {
    const at::Tensor own = all_rows.new_empty({all_rows.size(0) / group_.size(), all_rows.size(1)});
    return [own, wait = group_.reduce_scatter(own, all_rows)] {
      wait();
      return own;
    };
  }

 protected:
  [[nodiscard]] const Group& group() const { return group_; }

 private:
  Group group_;
};

/// Async tensor parallelism: the collective matmul of Wang et al. 2022. Pieces go round a ring, and
/// as many bytes are sent as by the collectives.
class OverlappedExchange final : public GroupExchange {
 public:
  using GroupExchange::GroupExchange;

  [[nodiscard]] nn::GatheredGemm gather_then_gemm(const at::Tensor& own_rows,
                                                  const nn::RowGemm& gemm) const override {
    const int size = group().size();
    const at::Tensor rows = own_rows.new_empty({size, own_rows.size(0), own_rows.size(1)});
    const at::Tensor result = own_rows.new_empty({size, own_rows.size(0), gemm.width});
    rows[group().rank()].copy_(own_rows);
    for (int step = 0; step < size; ++step) {
      const at::Tensor piece = rows[behind(step)];
      const Wait arrival = step + 1 < size ? pass_on(piece, rows[behind(step + 1)]) : nullptr;
      gemm.write(result[behind(step)], piece);
      if (arrival) arrival();
    }
    return {.all_rows = rows.flatten(0, 1), .result = result.flatten(0, 1)};
  }

  // A ring reduce-scatter: a chunk's partial sum starts on the rank after its owner, and each rank
  // on the way adds its own GEMM's result.
  [[nodiscard]] std::function<at::Tensor()> gemm_then_sum(const at::Tensor& all_rows,
                                                          const nn::RowGemm& gemm) const override {
    const int size = group().size();
    const at::Tensor rows = all_rows.view({size, all_rows.size(0) / size, all_rows.size(1)});
    at::Tensor sum = gemm(rows[behind(1)]);
    for (int step = 2; step <= size; ++step) {
      const at::Tensor incoming = sum.new_empty(sum.sizes());
      const Wait arrival = pass_on(sum, incoming);
      sum = gemm(rows[behind(step)]);
      arrival();
      sum.add_(incoming);
    }
    return [sum] { return sum; };
  }

 private:
  [[nodiscard]] int behind(int steps) const {
    return (group().rank() + group().size() - steps) % group().size();
  }
  [[nodiscard]] Wait pass_on(const at::Tensor& outgoing, const at::Tensor& incoming) const {
    return group().exchange({{.tensor = outgoing, .peer = behind(-1)}},
                            {{.tensor = incoming, .peer = behind(1)}});
  }
};

}  // namespace

nn::ExchangeSlot sequence_parallel_exchange(const Group& group, TensorTraffic traffic) {
  if (group.size() == 1) return {};
  if (traffic == TensorTraffic::kWhole)
    return nn::ExchangeSlot(std::make_shared<GroupExchange>(group));
  return nn::ExchangeSlot(std::make_shared<OverlappedExchange>(group));
}

}  // namespace meshtrain::parallel
