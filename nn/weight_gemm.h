#pragma once

#include <memory>

#include "diagnostics/error.h"
#include "kernels/matmul.h"
#include "nn/parameter.h"

namespace meshtrain::nn {

/// The three GEMMs of a layer with a weight matrix of [out, in]. Linear and LmHead multiply only
/// through this, so a subclass can pack the weights or compute in another number format. Where
/// several layers run together, `weight` spans them all. Recomputation may skip a GEMM, so one that
/// rounds stochastically needs a generator of its own.
class WeightGemm {
 public:
  WeightGemm() = default;
  WeightGemm(const WeightGemm&) = delete;
  WeightGemm& operator=(const WeightGemm&) = delete;
  virtual ~WeightGemm() = default;

  /// `out = x weight^T`
  virtual void forward(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight) const {
    kernels::matmul(out, x, weight.t(), kernels::Write::kOverwrite);
  }
  /// `grad_x = grad_out weight`, or `+=`
  virtual void input_gradient(const at::Tensor& grad_x, const at::Tensor& grad_out,
                              const at::Tensor& weight, kernels::Write write) const {
    kernels::matmul(grad_x, grad_out, weight, write);
  }
  /// `grad_weight = grad_out^T x`, or `+=`, in float32
  virtual void weight_gradient(const at::Tensor& grad_weight, const at::Tensor& grad_out,
                               const at::Tensor& x, kernels::Write write) const {
    kernels::matmul(grad_weight, grad_out.t(), x, write);
  }
};

/// A layer's slot for a WeightGemm. While it is empty, the layer takes the plain one.
class GemmSlot {
 public:
  GemmSlot() = default;
  explicit GemmSlot(std::shared_ptr<const WeightGemm> gemm) : gemm_(std::move(gemm)) {}

  const WeightGemm* operator->() const {
    static const WeightGemm plain;
    return gemm_ ? gemm_.get() : &plain;
  }
  /// The plain GEMMs take one dtype, and ATen promotes silently, as when a buffer is added.
  void check_input(const at::Tensor& x, const Parameter& weight) const {
    if (gemm_ || x.dtype() == weight.value().dtype()) return;
    throw Error(weight.name(), " is ", weight.value().dtype(), ", but its input is ", x.dtype(),
                ". Cast the input, or call keep_in_float32 on the weight");
  }
  bool operator==(const GemmSlot&) const = default;

 private:
  std::shared_ptr<const WeightGemm> gemm_;
};

}  // namespace meshtrain::nn
