#include "kernels/swiglu.h"

#include "device/simd_targets.h"
#include "device/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/swiglu.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE Vec sigmoid(Vec x) {
  const Vec exponent = hn::Min(splat(126), hn::Mul(x, splat(-kLog2E)));
  return hn::Div(splat(1), hn::Add(splat(1), exp2<T>(exponent)));
}

template <class T>
void activate(const at::Tensor& out, const at::Tensor& gate, const at::Tensor& up, int64_t begin,
              int64_t end) {
  const int64_t width = gate.size(1);
  const Rows<T> outs(out);
  const Rows<T> gates(gate);
  const Rows<T> ups(up);
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec g = load(gates[row] + i, left);
      store(hn::Mul(hn::Mul(g, sigmoid<T>(g)), load(ups[row] + i, left)), outs[row] + i, left);
    }
  }
}

template <class T>
void differentiate(const at::Tensor& result, const at::Tensor& grad, const at::Tensor& gate,
                   const at::Tensor& up, int64_t begin, int64_t end) {
  const int64_t width = gate.size(1);
  const Rows<T> results(result);
  const Rows<T> grads(grad);
  const Rows<T> gates(gate);
  const Rows<T> ups(up);
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec g = load(gates[row] + i, left);
      const Vec incoming = load(grads[row] + i, left);
      const Vec s = sigmoid<T>(g);
      const Vec silu = hn::Mul(g, s);
      const Vec slope = hn::MulAdd(silu, hn::Sub(splat(1), s), s);
      store(hn::Mul(hn::Mul(incoming, slope), load(ups[row] + i, left)), results[row] + i, left);
      store(hn::Mul(incoming, silu), results[row] + width + i, left);
    }
  }
}

auto pick_activate(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, activate); }
auto pick_differentiate(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, differentiate); }

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_activate);
HWY_EXPORT(pick_differentiate);

at::Tensor swiglu_forward(const at::Tensor& gate, const at::Tensor& up) {
  check_alike(gate, {gate, up});
  at::Tensor out = gate.new_empty(gate.sizes());
  const auto activate = HWY_DYNAMIC_DISPATCH(pick_activate)(gate);
  device::parallel_for(gate.size(0), rows_per_task(gate.size(1)),
                       [&](int64_t begin, int64_t end) { activate(out, gate, up, begin, end); });
  return out;
}

at::Tensor swiglu_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& up) {
  check_alike(gate, {gate, up, grad});
  at::Tensor result = gate.new_empty({gate.size(0), 2 * gate.size(1)});
  const auto differentiate = HWY_DYNAMIC_DISPATCH(pick_differentiate)(gate);
  device::parallel_for(gate.size(0), rows_per_task(gate.size(1)), [&](int64_t begin, int64_t end) {
    differentiate(result, grad, gate, up, begin, end);
  });
  return result;
}

}  // namespace meshtrain::kernels::cpu
#endif
