#include "kernels/rms_norm.h"

#include <cmath>

#include "device/threads.h"
#include "kernels/cpu/each_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE Vec gains(const T* weights, int64_t left, float offset) {
  return hn::Add(load(weights, left), splat(offset));
}

template <class T>
void normalize(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& weight, float eps,
               float offset, const RmsNormOutput& output, int64_t begin, int64_t end) {
  const int64_t width = x.size(1);
  const Rows<T> inputs(x);
  const Rows<T> branches(branch);
  const Rows<T> sums(output.sum);
  const Rows<T> normed(output.normed);
  const T* weights = weight.data_ptr<T>();
  auto* inverse_rms = output.inverse_rms.data_ptr<float>();
  for (int64_t row = begin; row < end; ++row) {
    T* sum = sums[row];
    Vec squares = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      if (branches[row] != nullptr) {
        store(hn::Add(load(inputs[row] + i, left), load(branches[row] + i, left)), sum + i, left);
      }
      const Vec rounded = load(sum + i, left);
      squares = hn::MulAdd(rounded, rounded, squares);
    }
    const float mean_square = sum_of_lanes(squares) / static_cast<float>(width);
    inverse_rms[row] = std::isinf(mean_square) ? NAN : 1 / std::sqrt(mean_square + eps);
    const Vec scale = splat(inverse_rms[row]);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec unit = hn::Mul(load(sum + i, left), scale);
      store(hn::Mul(unit, gains(weights + i, left, offset)), normed[row] + i, left);
    }
  }
}

/// `grad_weight` receives the sum over these rows alone.
template <class T>
void differentiate_norm(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                        const RmsNormOutput& saved, const at::Tensor& weight, float offset,
                        const at::Tensor& result, float* grad_weight, int64_t begin, int64_t end) {
  const int64_t width = weight.size(0);
  const Rows<T> grads(grad_normed);
  const Rows<T> other_grads(grad_sum);
  const Rows<T> sums(saved.sum);
  const Rows<T> results(result);
  const T* weights = weight.data_ptr<T>();
  const auto* inverse_rms = saved.inverse_rms.data_ptr<float>();
  std::fill_n(grad_weight, width, 0.0F);
  for (int64_t row = begin; row < end; ++row) {
    const Vec scale = splat(inverse_rms[row]);
    Vec dot = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec unit = hn::Mul(load(sums[row] + i, left), scale);
      const Vec product = hn::Mul(load(grads[row] + i, left), unit);
      dot = hn::MulAdd(product, gains(weights + i, left, offset), dot);
      store(hn::Add(load(grad_weight + i, left), product), grad_weight + i, left);
    }
    const Vec along = splat(sum_of_lanes(dot) * inverse_rms[row] / static_cast<float>(width));
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec grad_unit = hn::Mul(load(grads[row] + i, left), gains(weights + i, left, offset));
      const Vec across = hn::NegMulAdd(load(sums[row] + i, left), along, grad_unit);
      const Vec other = other_grads[row] != nullptr ? load(other_grads[row] + i, left) : splat(0);
      store(hn::MulAdd(across, scale, other), results[row] + i, left);
    }
  }
}

auto pick_normalize(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, normalize); }
auto pick_differentiate_norm(const at::Tensor& x) {
  return MESHTRAIN_FOR_DTYPE_OF(x, differentiate_norm);
}

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_normalize);
HWY_EXPORT(pick_differentiate_norm);

RmsNormOutput rms_norm_forward(const at::Tensor& x, const at::Tensor& branch,
                               const at::Tensor& weight, double eps, double offset) {
  check_alike(x, {x, branch, weight.expand({x.size(0), weight.size(0)})});
  RmsNormOutput output = shapes::rms_norm_forward(x, branch, weight, eps);
  const auto normalize = HWY_DYNAMIC_DISPATCH(pick_normalize)(x);
  device::parallel_for(x.size(0), rows_per_task(x.size(1)), [&](int64_t begin, int64_t end) {
    normalize(x, branch, weight, static_cast<float>(eps), static_cast<float>(offset), output, begin,
              end);
  });
  return output;
}

RmsNormGradients rms_norm_backward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                   const at::Tensor& sum, const at::Tensor& inverse_rms,
                                   const at::Tensor& weight, double offset) {
  check_alike(sum, {sum, grad_normed, grad_sum, weight.expand({sum.size(0), weight.size(0)})});
  const int64_t grain = std::max<int64_t>(32, rows_per_task(sum.size(1)));
  const at::Tensor result = sum.new_empty(sum.sizes());
  const at::Tensor shares = sum.new_empty({ceil_div(sum.size(0), grain), sum.size(1)}, at::kFloat);
  const RmsNormOutput saved{.sum = sum, .inverse_rms = inverse_rms};
  const auto differentiate = HWY_DYNAMIC_DISPATCH(pick_differentiate_norm)(sum);
  device::parallel_for(sum.size(0), grain, [&](int64_t begin, int64_t end) {
    float* share = Rows<float>(shares)[begin / grain];
    differentiate(grad_normed, grad_sum, saved, weight, static_cast<float>(offset), result, share,
                  begin, end);
  });
  return {.sum = result, .weight = shares.sum(0)};
}

}  // namespace meshtrain::kernels::cpu
#endif
