#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/grouped_matmul.h"
#include "nn/expert_exchange.h"

// The index arithmetic of a mixture of experts. On a GPU it stays there, but for the counts of
// an all-to-all.
namespace meshtrain::nn {

/// Returns how often each number below `end` is among the keys. Unlike `bincount`, it does not wait
/// for a GPU.
at::Tensor count_keys(const at::Tensor& keys, int64_t end);

/// Lists the entries of a matrix of keys, [rows, width], in the order of the keys, and keeps the
/// first `count`. Those of one key stay in their order.
struct Permutation {
  Permutation() = default;
  Permutation(const at::Tensor& keys, int64_t count);

  at::Tensor entries;  ///< [count]: each one's index in the flattened matrix
  at::Tensor rows;     ///< [count]: and its row
  at::Tensor slots;    ///< [rows, width]: the inverse, with -1 for those left out
};

/// How many rows go where.
struct DispatchCounts {
  /// `exchange` is null if a rank has all experts. Otherwise the host needs the sizes of the
  /// all-to-all, and this is the layer's one wait for a GPU.
  static DispatchCounts of(const at::Tensor& choices, int64_t experts,
                           const ExpertExchange* exchange);

  std::vector<int64_t> sent;      ///< to each rank
  std::vector<int64_t> received;  ///< from each rank
  kernels::RowGroups groups;      ///< the tokens of each of this rank's experts
};

/// Dispatch and combine. A token travels once to each rank that has any of its experts, however
/// many of them, and comes back as their sum.
class TokenDispatch {
 public:
  using Arrival = std::function<Tensors()>;

  TokenDispatch(const at::Tensor& choices, int64_t experts, DispatchCounts counts,
                const ExpertExchange* exchange);

  [[nodiscard]] bool is_local() const { return exchange_ == nullptr; }
  [[nodiscard]] const kernels::RowGroups& groups() const { return counts_.groups; }

  /// Sends each token's row of the matrices to the ranks of its experts.
  [[nodiscard]] Arrival start_dispatch(Tensors matrices) const;
  /// From the `choices` that have arrived, the rows that this rank's experts take.
  [[nodiscard]] Permutation by_expert(const at::Tensor& choices) const;
  /// Returns the expert of each of those rows, as its index among this rank's.
  [[nodiscard]] at::Tensor experts_of(const at::Tensor& choices, const Permutation& order) const {
    return choices.flatten().index_select(0, order.entries).sub_(first_expert_);
  }
  /// Sends rows back to where they came from. A token's are added up there, with its row of `base`
  /// if that is defined. A local dispatch takes no base.
  [[nodiscard]] Arrival start_combine(const Tensors& matrices, const at::Tensor& base = {}) const;

 private:
  const ExpertExchange* exchange_;
  DispatchCounts counts_;
  int64_t first_expert_;
  Permutation by_rank_;
};

}  // namespace meshtrain::nn
