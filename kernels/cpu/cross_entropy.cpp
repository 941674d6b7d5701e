#include "kernels/cross_entropy.h"

#include <cmath>
#include <limits>

#include "device/threads.h"
#include "kernels/cpu/each_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// The relative error is below 1e-6. Near 0, where `1 - e` would cancel, it takes the Taylor
/// series.
HWY_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec one = splat(1);
  const Vec e = exp2(hn::Mul(hn::Abs(x), splat(-2 * kLog2E)));
  const Vec far = hn::CopySign(hn::Div(hn::Sub(one, e), hn::Add(one, e)), x);
  const Vec square = hn::Mul(x, x);
  Vec series = hn::MulAdd(splat(62.0F / 2835), square, splat(-17.0F / 315));
  series = hn::MulAdd(series, square, splat(2.0F / 15));
  series = hn::MulAdd(series, square, splat(-1.0F / 3));
  const Vec near = hn::MulAdd(hn::Mul(series, square), x, x);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.3F)), near, far);
}

template <class T>
void cap_logits(const at::Tensor& logits, float cap, int64_t begin, int64_t end) {
  const int64_t width = logits.size(1);
  const Vec inverse = splat(1 / cap);
  for (int64_t row = begin; row < end; ++row) {
    T* values = Rows<T>(logits)[row];
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec capped = hyperbolic_tangent(hn::Mul(load(values + i, width - i), inverse));
      store(hn::Mul(capped, splat(cap)), values + i, width - i);
    }
  }
}

template <class T>
void summarize(const at::Tensor& statistics, const at::Tensor& logits, const int64_t* targets,
               int64_t first_id, int64_t begin, int64_t end) {
  const int64_t width = logits.size(1);
  for (int64_t row = begin; row < end; ++row) {
    const T* values = Rows<T>(logits)[row];
    Vec largest = splat(std::numeric_limits<float>::lowest());
    for (int64_t i = 0; i < width; i += kLanes) {
      largest = hn::Max(largest, load(values + i, width - i, kMinusInfinity));
    }
    const float shift = max_of_lanes(largest);
    Vec sum = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec below = hn::Sub(load(values + i, width - i, kMinusInfinity), splat(shift));
      sum = hn::Add(sum, exp2(hn::Mul(below, splat(kLog2E))));
    }
    const int64_t target = targets[row] - first_id;
    float* result = Rows<float>(statistics)[row];
    result[0] = shift + std::log(sum_of_lanes(sum));
    result[1] = target >= 0 && target < width ? static_cast<float>(values[target]) : 0;
  }
}

template <class T>
void differentiate_logits(const at::Tensor& logits, const int64_t* targets, int64_t first_id,
                          const float* log_sum_exp, float z_loss, float cap, int64_t begin,
                          int64_t end) {
  const int64_t width = logits.size(1);
  const float inverse_cap = cap > 0 ? 1 / cap : 0;
  for (int64_t row = begin; row < end; ++row) {
    T* values = Rows<T>(logits)[row];
    const int64_t target = targets[row] - first_id;
    const bool has_target = target >= 0 && target < width;
    // The logit is read first, so that a probability near 1 is not rounded before 1 is subtracted.
    const float target_logit = has_target ? static_cast<float>(values[target]) : 0;
    const Vec shift = splat(log_sum_exp[row]);
    const float z_slope = std::isinf(log_sum_exp[row]) ? 0 : 2 * z_loss * log_sum_exp[row];
    const Vec factor = splat(1 + z_slope);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec logit = load(values + i, width - i, kMinusInfinity);
      Vec gradient = hn::Mul(exp2<T>(hn::Mul(hn::Sub(logit, shift), splat(kLog2E))), factor);
      if (cap > 0) {
        const Vec share = hn::Mul(logit, splat(inverse_cap));
        gradient = hn::Mul(gradient, hn::NegMulAdd(share, share, splat(1)));
      }
      store(gradient, values + i, width - i);
    }
    if (!has_target) continue;
    const float log_probability = target_logit - log_sum_exp[row];
    const float gradient = std::expm1(log_probability) + (z_slope * std::exp(log_probability));
    const float share = target_logit * inverse_cap;
    values[target] = cap > 0 ? gradient * (1 - (share * share)) : gradient;
  }
}

auto pick_cap_logits(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, cap_logits); }
auto pick_summarize(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, summarize); }
auto pick_differentiate_logits(const at::Tensor& x) {
  return MESHTRAIN_FOR_DTYPE_OF(x, differentiate_logits);
}

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_cap_logits);
HWY_EXPORT(pick_summarize);
HWY_EXPORT(pick_differentiate_logits);

void soft_cap(const at::Tensor& logits, double cap) {
  check_alike(logits, {logits});
  const auto cap_logits = HWY_DYNAMIC_DISPATCH(pick_cap_logits)(logits);
  device::parallel_for(logits.size(0), rows_per_task(logits.size(1)), [&](auto begin, auto end) {
    cap_logits(logits, static_cast<float>(cap), begin, end);
  });
}

at::Tensor cross_entropy_statistics(const at::Tensor& logits, const at::Tensor& targets,
                                    int64_t first_id) {
  check_alike(logits, {logits});
  const at::Tensor ids = targets.view({logits.size(0)}).contiguous();
  at::Tensor statistics = logits.new_empty({logits.size(0), 2}, at::kFloat);
  const auto summarize = HWY_DYNAMIC_DISPATCH(pick_summarize)(logits);
  device::parallel_for(logits.size(0), rows_per_task(logits.size(1)), [&](auto begin, auto end) {
    summarize(statistics, logits, ids.data_ptr<int64_t>(), first_id, begin, end);
  });
  return statistics;
}

void cross_entropy_gradient(const at::Tensor& logits, const at::Tensor& targets, int64_t first_id,
                            const at::Tensor& log_sum_exp, double z_loss, double cap) {
  check_alike(logits, {logits});
  const at::Tensor ids = targets.view({logits.size(0)}).contiguous();
  const at::Tensor shifts = log_sum_exp.view({logits.size(0)}).contiguous();
  const auto differentiate = HWY_DYNAMIC_DISPATCH(pick_differentiate_logits)(logits);
  device::parallel_for(logits.size(0), rows_per_task(logits.size(1)), [&](auto begin, auto end) {
    differentiate(logits, ids.data_ptr<int64_t>(), first_id, shifts.data_ptr<float>(),
                  static_cast<float>(z_loss), static_cast<float>(cap), begin, end);
  });
}

}  // namespace meshtrain::kernels::cpu
#endif
