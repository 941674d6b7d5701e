#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace meshtrain::nn {

/// How a leaf reaches the ranks that share its weight. Between such leaves each rank holds its own
/// tokens; inside them each holds all tokens and a part of the features. Either operation is the
/// other's backward.
class TokenExchange {
 public:
  TokenExchange() = default;
  TokenExchange(const TokenExchange&) = delete;
  TokenExchange& operator=(const TokenExchange&) = delete;
  virtual ~TokenExchange() = default;

  /// The rows of all ranks.
  [[nodiscard]] virtual at::Tensor gather(const at::Tensor& own_rows) const = 0;
  /// Starts to sum over the ranks. The result waits for this rank's rows of the sum.
  [[nodiscard]] virtual std::function<at::Tensor()> start_sum(const at::Tensor& all_rows) const = 0;
};

/// A leaf's slot for an exchange. While it is empty, rows stay as they are.
class ExchangeSlot {
 public:
  ExchangeSlot() = default;
  explicit ExchangeSlot(std::shared_ptr<const TokenExchange> exchange)
      : exchange_(std::move(exchange)) {}

  [[nodiscard]] at::Tensor gather(const at::Tensor& rows) const {
    return exchange_ ? exchange_->gather(rows.contiguous()) : rows.contiguous();
  }
  [[nodiscard]] std::function<at::Tensor()> start_sum(const at::Tensor& rows) const {
    if (exchange_) return exchange_->start_sum(rows);
    return [rows] { return rows; };
  }
  [[nodiscard]] at::Tensor sum(const at::Tensor& rows) const { return start_sum(rows)(); }
  [[nodiscard]] bool empty() const { return exchange_ == nullptr; }
  bool operator==(const ExchangeSlot&) const = default;

 private:
  std::shared_ptr<const TokenExchange> exchange_;
};

}  // namespace meshtrain::nn
