#include "kernels/gated_norm.h"

#include <cmath>

#include "device/threads.h"
#include "kernels/cpu/each_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE float inverse_rms_of_head(const T* head, int64_t width, float eps) {
  Vec squares = splat(0);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = load(head + i, width - i);
    squares = hn::MulAdd(value, value, squares);
  }
  const float mean_square = sum_of_lanes(squares) / static_cast<float>(width);
  return std::isinf(mean_square) ? NAN : 1 / std::sqrt(mean_square + eps);
}

template <class T>
void normalize_and_gate(const at::Tensor& out, const GatedNormInputs& inputs, int64_t begin,
                        int64_t end) {
  const int64_t width = inputs.head_dim();
  const int64_t columns = inputs.x.size(1);
  const Rows<T> values(inputs.x);
  const Rows<T> gates(inputs.gate);
  const Rows<T> outs(out);
  const T* weights = inputs.weight.data_ptr<T>();
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t head = 0; head < columns; head += width) {
      const T* x = values[row] + head;
      const Vec scale = splat(inverse_rms_of_head(x, width, static_cast<float>(inputs.eps)));
      for (int64_t i = 0; i < width; i += kLanes) {
        const int64_t left = width - i;
        const Vec gate = load(gates[row] + head + i, left);
        const Vec normed = hn::Mul(hn::Mul(load(x + i, left), scale), load(weights + i, left));
        store(hn::Mul(normed, hn::Mul(gate, sigmoid<T>(gate))), outs[row] + head + i, left);
      }
    }
  }
}

/// `share` has two rows as wide as a head. The first receives the weight's gradient over these
/// tokens alone, and the second is scratch.
template <class T>
void differentiate_gated_norm(const at::Tensor& grad_x, const at::Tensor& grad_gate,
                              const at::Tensor& grad, const GatedNormInputs& inputs, float* share,
                              int64_t begin, int64_t end) {
  const int64_t width = inputs.head_dim();
  const int64_t columns = inputs.x.size(1);
  const Rows<T> values(inputs.x);
  const Rows<T> gates(inputs.gate);
  const Rows<T> grads(grad);
  const Rows<T> grad_values(grad_x);
  const Rows<T> grad_gates(grad_gate);
  const T* weights = inputs.weight.data_ptr<T>();
  float* grad_unit = share + width;
  std::fill_n(share, 2 * width, 0.0F);
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t head = 0; head < columns; head += width) {
      const T* x = values[row] + head;
      const Vec scale = splat(inverse_rms_of_head(x, width, static_cast<float>(inputs.eps)));
      Vec dot = splat(0);
      for (int64_t i = 0; i < width; i += kLanes) {
        const int64_t left = width - i;
        const Vec gate = load(gates[row] + head + i, left);
        const Vec open = sigmoid<T>(gate);
        const Vec silu = hn::Mul(gate, open);
        const Vec slope = hn::MulAdd(silu, hn::Sub(splat(1), open), open);
        const Vec unit = hn::Mul(load(x + i, left), scale);
        const Vec incoming = load(grads[row] + head + i, left);
        const Vec weighted = hn::Mul(incoming, load(weights + i, left));
        store(hn::Mul(hn::Mul(weighted, unit), slope), grad_gates[row] + head + i, left);
        store(hn::MulAdd(hn::Mul(incoming, silu), unit, load(share + i, left)), share + i, left);
        store(hn::Mul(weighted, silu), grad_unit + i, left);
        dot = hn::MulAdd(hn::Mul(weighted, silu), unit, dot);
      }
      const Vec along = hn::Mul(splat(sum_of_lanes(dot) / static_cast<float>(width)), scale);
      for (int64_t i = 0; i < width; i += kLanes) {
        const int64_t left = width - i;
        const Vec across = hn::NegMulAdd(load(x + i, left), along, load(grad_unit + i, left));
        store(hn::Mul(across, scale), grad_values[row] + head + i, left);
      }
    }
  }
}

auto pick_normalize_and_gate(const at::Tensor& x) {
  return MESHTRAIN_FOR_DTYPE_OF(x, normalize_and_gate);
}
auto pick_differentiate_gated_norm(const at::Tensor& x) {
  return MESHTRAIN_FOR_DTYPE_OF(x, differentiate_gated_norm);
}

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_normalize_and_gate);
HWY_EXPORT(pick_differentiate_gated_norm);

at::Tensor gated_norm_forward(const GatedNormInputs& inputs) {
  inputs.check();
  at::Tensor out = shapes::gated_norm_forward(inputs);
  const auto normalize = HWY_DYNAMIC_DISPATCH(pick_normalize_and_gate)(out);
  device::parallel_for(out.size(0), rows_per_task(out.size(1)),
                       [&](int64_t begin, int64_t end) { normalize(out, inputs, begin, end); });
  return out;
}

GatedNormGradients gated_norm_backward(const at::Tensor& grad_gate, const at::Tensor& grad,
                                       const GatedNormInputs& inputs) {
  inputs.check();
  const at::Tensor& x = inputs.x;
  check_alike(x, {grad_gate, grad});
  const int64_t grain = std::max<int64_t>(32, rows_per_task(x.size(1)));
  const at::Tensor grad_x = x.new_empty(x.sizes());
  const at::Tensor shares =
      x.new_empty({ceil_div(x.size(0), grain), 2, inputs.head_dim()}, at::kFloat);
  const auto differentiate = HWY_DYNAMIC_DISPATCH(pick_differentiate_gated_norm)(x);
  device::parallel_for(x.size(0), grain, [&](int64_t begin, int64_t end) {
    differentiate(grad_x, grad_gate, grad, inputs, Rows<float>(shares)[begin / grain], begin, end);
  });
  return {.x = grad_x, .weight = shares.select(1, 0).sum(0)};
}

}  // namespace meshtrain::kernels::cpu
#endif
