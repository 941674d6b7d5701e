#pragma once

#include "nn/tape.h"

namespace meshtrain::nn {

/// Root-mean-square normalisation with a learned gain (Zhang and Sennrich 2019).
class RMSNorm final : public Module {
 public:
  struct Result {
    at::Tensor sum;
    at::Tensor normed;
  };

  RMSNorm(Module& parent, std::string_view name, int64_t width, double eps);

  /// Normalises each run of `width` values, so rows of several heads are normalised head by head.
  at::Tensor forward(Tape& tape, const at::Tensor& x);
  /// Adds a branch to the residual stream and normalises the sum, in one pass.
  Result add_and_forward(Tape& tape, const at::Tensor& stream, const at::Tensor& branch);

 private:
  LeafResult run(Tape& tape, const Tensors& inputs);

  Parameter* weight_;
  double eps_;
};

}  // namespace meshtrain::nn
