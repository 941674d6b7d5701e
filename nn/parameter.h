#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <string>
#include <vector>

#include "kernels/matmul.h"

namespace meshtrain::nn {

/// The distribution of a parameter's initial values.
struct Init {
  static Init ones() { return {.mean = 1}; }
  static Init normal(double deviation) { return {.std = deviation}; }
  /// No value lies further than `limit` from zero.
  static Init truncated_normal(double deviation, double limit) {
    return {.std = deviation, .cutoff = limit / deviation};
  }

  double mean = 0;
  double std = 0;
  double cutoff = std::numeric_limits<double>::infinity();  ///< in standard deviations
};

/// A vector or a matrix of weights. It owns no memory: whoever runs the model lends it a value and
/// a gradient for as long as they are needed, and those may be a part of the whole. Leaves ask for
/// them anew in backward, so nothing that they save aliases a weight.
class Parameter {
 public:
  struct GradientTarget {
    at::Tensor tensor;
    kernels::Write write;
  };

  Parameter(std::string name, std::vector<int64_t> shape, Init init);
  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;
  ~Parameter() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Of the whole parameter.
  [[nodiscard]] const std::vector<int64_t>& shape() const { return shape_; }
  [[nodiscard]] int64_t numel() const;

  /// Fills `part`, which starts at `offset` in the whole. An element's value depends on the seed,
  /// the name and its place in the whole, and so not on how the parameter is split.
  void fill_initial(const at::Tensor& part, const std::vector<int64_t>& offset, int64_t seed) const;

  [[nodiscard]] const at::Tensor& value() const;
  /// For a caller that writes every element. The first one overwrites, which saves zeroing.
  GradientTarget claim_gradient();
  /// The float32 sum so far.
  const at::Tensor& gradient();

  /// An undefined tensor takes the loan back.
  void lend_value(at::Tensor value) { value_ = std::move(value); }
  /// What the memory holds counts as nothing.
  void lend_gradient(at::Tensor gradient);

 private:
  std::string name_;
  std::vector<int64_t> shape_;
  Init init_;
  at::Tensor value_;
  at::Tensor gradient_;
  bool gradient_written_ = false;
};

}  // namespace meshtrain::nn
