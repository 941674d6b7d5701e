#include "kernels/gated_activation.h"

#include "device/threads.h"
#include "kernels/cpu/each_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

using Gating = Activation::Kind;

/// The two factors of a gated activation, and the derivative of the first.
struct GatedFactors {
  Vec gate;
  Vec gate_slope;
  Vec up;
};

template <class T, Gating kKind>
HWY_INLINE GatedFactors gated_factors(Vec gate, Vec up, const Activation& activation) {
  const auto gated = [&](Vec x, Vec z, Vec z_slope) HWY_ATTR {
    const Vec open = sigmoid<T>(z);
    const Vec value = hn::Mul(x, open);
    const Vec closed = hn::Sub(splat(1), open);
    const Vec pull = kKind == Gating::kSwiglu ? closed : hn::Mul(closed, z_slope);
    return GatedFactors{.gate = value, .gate_slope = hn::MulAdd(value, pull, open), .up = up};
  };
  if constexpr (kKind == Gating::kSwiglu) {
    return gated(gate, gate, splat(1));
  } else if constexpr (kKind == Gating::kGeglu) {
    const Vec square = hn::Mul(gate, gate);
    const Vec linear = splat(Activation::kGeluLinear);
    return gated(gate, hn::Mul(gate, hn::MulAdd(square, splat(Activation::kGeluCubic), linear)),
                 hn::MulAdd(square, splat(3 * Activation::kGeluCubic), linear));
  } else {
    // Unlike Min and Max, a comparison keeps a NaN on every instruction set.
    const Vec limit = splat(activation.limit);
    const Vec alpha = splat(activation.alpha);
    const auto is_clamped = hn::Ge(gate, limit);
    const Vec x = hn::IfThenElse(is_clamped, limit, gate);
    const GatedFactors free = gated(x, hn::Mul(x, alpha), alpha);
    const Vec within = hn::IfThenElse(hn::Gt(hn::Abs(up), limit), hn::CopySign(limit, up), up);
    return {.gate = free.gate,
            .gate_slope = hn::IfThenZeroElse(is_clamped, free.gate_slope),
            .up = hn::Add(within, splat(1))};
  }
}

template <class T, Gating kKind>
void activate(const at::Tensor& out, const GatedRows& inputs, Activation activation, int64_t begin,
              int64_t end) {
  const int64_t width = inputs.gate.size(1);
  const Rows<T> outs(out);
  const Rows<T> gates(inputs.gate);
  const Rows<T> ups(inputs.up);
  const Rows<float> weights(inputs.weights);
  for (int64_t row = begin; row < end; ++row) {
    const Vec weight = splat(weights[row] == nullptr ? 1 : *weights[row]);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const GatedFactors factors =
          gated_factors<T, kKind>(load(gates[row] + i, left), load(ups[row] + i, left), activation);
      store(hn::Mul(factors.gate, hn::Mul(factors.up, weight)), outs[row] + i, left);
    }
  }
}

template <class T, Gating kKind>
void differentiate_gating(const GatedRows& gradients, const at::Tensor& grad,
                          const GatedRows& inputs, Activation activation, int64_t begin,
                          int64_t end) {
  const int64_t width = inputs.gate.size(1);
  const Rows<T> grad_gates(gradients.gate);
  const Rows<T> grad_ups(gradients.up);
  const Rows<float> grad_weights(gradients.weights);
  const Rows<T> grads(grad);
  const Rows<T> gates(inputs.gate);
  const Rows<T> ups(inputs.up);
  const Rows<float> weights(inputs.weights);
  for (int64_t row = begin; row < end; ++row) {
    const Vec weight = splat(weights[row] == nullptr ? 1 : *weights[row]);
    Vec grad_weight = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec up = load(ups[row] + i, left);
      const GatedFactors factors =
          gated_factors<T, kKind>(load(gates[row] + i, left), up, activation);
      const Vec unweighted = load(grads[row] + i, left);
      const Vec incoming = hn::Mul(unweighted, weight);
      const Vec unclamped = hn::Mul(incoming, factors.gate);
      const Vec grad_up =
          kKind == Gating::kClampedSwiglu
              ? hn::IfThenZeroElse(hn::Ge(hn::Abs(up), splat(activation.limit)), unclamped)
              : unclamped;
      store(hn::Mul(hn::Mul(incoming, factors.gate_slope), factors.up), grad_gates[row] + i, left);
      store(grad_up, grad_ups[row] + i, left);
      grad_weight = hn::MulAdd(hn::Mul(unweighted, factors.gate), factors.up, grad_weight);
    }
    if (weights[row] != nullptr) *grad_weights[row] = sum_of_lanes(grad_weight);
  }
}

auto pick_activate(const at::Tensor& x, Gating kind) {
  if (kind == Gating::kSwiglu) return MESHTRAIN_FOR_DTYPE_OF(x, activate, Gating::kSwiglu);
  if (kind == Gating::kGeglu) return MESHTRAIN_FOR_DTYPE_OF(x, activate, Gating::kGeglu);
  return MESHTRAIN_FOR_DTYPE_OF(x, activate, Gating::kClampedSwiglu);
}
auto pick_differentiate_gating(const at::Tensor& x, Gating kind) {
  if (kind == Gating::kSwiglu)
    return MESHTRAIN_FOR_DTYPE_OF(x, differentiate_gating, Gating::kSwiglu);
  if (kind == Gating::kGeglu)
    return MESHTRAIN_FOR_DTYPE_OF(x, differentiate_gating, Gating::kGeglu);
  return MESHTRAIN_FOR_DTYPE_OF(x, differentiate_gating, Gating::kClampedSwiglu);
}

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_activate);
HWY_EXPORT(pick_differentiate_gating);

at::Tensor gated_forward(const GatedRows& inputs, Activation activation) {
  const at::Tensor& gate = inputs.gate;
  check_alike(gate, {gate, inputs.up});
  optional_per_row(inputs.weights, gate);
  at::Tensor out = shapes::gated_forward(inputs, activation);
  const auto activate = HWY_DYNAMIC_DISPATCH(pick_activate)(gate, activation.kind);
  device::parallel_for(gate.size(0), rows_per_task(gate.size(1)), [&](int64_t begin, int64_t end) {
    activate(out, inputs, activation, begin, end);
  });
  return out;
}

void gated_backward(const GatedRows& gradients, const at::Tensor& grad, const GatedRows& inputs,
                    Activation activation) {
  const at::Tensor& gate = inputs.gate;
  check_alike(gate, {gate, inputs.up, grad, gradients.gate, gradients.up});
  optional_per_row(inputs.weights, gate);
  const auto differentiate = HWY_DYNAMIC_DISPATCH(pick_differentiate_gating)(gate, activation.kind);
  device::parallel_for(gate.size(0), rows_per_task(gate.size(1)), [&](int64_t begin, int64_t end) {
    differentiate(gradients, grad, inputs, activation, begin, end);
  });
}

}  // namespace meshtrain::kernels::cpu
#endif
