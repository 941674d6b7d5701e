#include "kernels/causal_conv.h"

#include <vector>

#include "device/threads.h"
#include "kernels/cpu/each_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

/// The rows of [batch, seq, channels], each sample after its tail.
template <class T>
class TailedRows {
 public:
  TailedRows(const at::Tensor& tokens, const at::Tensor& tail)
      : tokens_(tokens.data_ptr<T>(), tokens.stride(1)),
        sample_stride_(tokens.stride(0)),
        tail_(tail.data_ptr<T>(), tail.size(2)),
        tail_length_(tail.size(1)) {}

  /// A negative token lies in the tail.
  [[nodiscard]] T* at(int64_t sample, int64_t token) const {
    if (token < 0) return tail_[((sample + 1) * tail_length_) + token];
    return tokens_[token] + (sample * sample_stride_);
  }

 private:
  Rows<T> tokens_;
  int64_t sample_stride_;
  Rows<T> tail_;
  int64_t tail_length_;
};

/// A row, and the taps that multiply it.
template <class T>
struct ConvTerm {
  const T* values;
  const float* taps;
};

template <class T>
HWY_INLINE Vec sum_of_terms(const std::vector<ConvTerm<T>>& terms, int64_t column, int64_t left) {
  Vec sum = splat(0);
  for (const ConvTerm<T>& term : terms)
    sum = hn::MulAdd(load(term.values + column, left), load(term.taps + column, left), sum);
  return sum;
}

/// Writes the SiLU of the convolution for these rows, which count through all samples. Given
/// `grad_taps`, it multiplies `out` by the SiLU's slope instead, and sums the taps' gradient there.
template <class T>
void convolve(const at::Tensor& out, const ConvInputs& inputs, float* grad_taps, int64_t begin,
              int64_t end) {
  const int64_t length = inputs.x.size(1);
  const int64_t width = inputs.x.size(2);
  const int64_t last_tap = inputs.tap_count() - 1;
  const TailedRows<T> x(inputs.x, inputs.tail);
  const Rows<T> outs(out.data_ptr<T>(), width);
  const Rows<float> taps(inputs.taps);
  const int64_t* offsets = inputs.offsets.defined() ? inputs.offsets.data_ptr<int64_t>() : nullptr;
  if (grad_taps != nullptr) std::fill_n(grad_taps, inputs.taps.numel(), 0.0F);
  std::vector<ConvTerm<T>> terms;
  for (int64_t row = begin; row < end; ++row) {
    terms.resize(1 + (offsets == nullptr ? last_tap : std::min(last_tap, offsets[row])));
    for (int64_t lag = 0; lag < std::ssize(terms); ++lag)
      terms[lag] = {.values = x.at(row / length, (row % length) - lag),
                    .taps = taps[last_tap - lag]};
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec sum = sum_of_terms(terms, i, left);
      const Vec share = sigmoid<T>(sum);
      const Vec silu = hn::Mul(sum, share);
      if (grad_taps == nullptr) {
        store(silu, outs[row] + i, left);
        continue;
      }
      const Vec slope = hn::MulAdd(silu, hn::Sub(splat(1), share), share);
      const Vec grad = hn::Mul(load(outs[row] + i, left), slope);
      store(grad, outs[row] + i, left);
      for (const ConvTerm<T>& term : terms) {
        float* total = grad_taps + (term.taps - taps[0]) + i;
        store(hn::MulAdd(grad, load(term.values + i, left), load(total, left)), total, left);
      }
    }
  }
}

/// Its rows count the tails and the tokens through all samples.
template <class T>
void convolve_back(const at::Tensor& grad_x, const at::Tensor& grad_tail,
                   const at::Tensor& grad_sums, const ConvInputs& inputs, int64_t begin,
                   int64_t end) {
  const int64_t length = inputs.x.size(1);
  const int64_t width = inputs.x.size(2);
  const int64_t last_tap = inputs.tap_count() - 1;
  const TailedRows<T> results(grad_x, grad_tail);
  const Rows<T> grads(grad_sums.data_ptr<T>(), width);
  const Rows<float> taps(inputs.taps);
  const int64_t* offsets = inputs.offsets.defined() ? inputs.offsets.data_ptr<int64_t>() : nullptr;
  std::vector<ConvTerm<T>> terms;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t sample = row / (last_tap + length);
    const int64_t token = (row % (last_tap + length)) - last_tap;
    terms.clear();
    for (int64_t lag = std::max<int64_t>(0, -token); lag <= last_tap && token + lag < length;
         ++lag) {
      const int64_t reader = (sample * length) + token + lag;
      if (offsets == nullptr || lag <= offsets[reader])
        terms.push_back({.values = grads[reader], .taps = taps[last_tap - lag]});
    }
    T* result = results.at(sample, token);
    for (int64_t i = 0; i < width; i += kLanes)
      store(sum_of_terms(terms, i, width - i), result + i, width - i);
  }
}

auto pick_convolve(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, convolve); }
auto pick_convolve_back(const at::Tensor& x) { return MESHTRAIN_FOR_DTYPE_OF(x, convolve_back); }

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_convolve);
HWY_EXPORT(pick_convolve_back);

at::Tensor causal_conv_forward(const ConvInputs& inputs) {
  inputs.check();
  const at::Tensor& x = inputs.x;
  at::Tensor out = shapes::causal_conv_forward(inputs);
  const auto convolve = HWY_DYNAMIC_DISPATCH(pick_convolve)(x);
  device::parallel_for(
      x.size(0) * x.size(1), std::max<int64_t>(32, rows_per_task(x.size(2))),
      [&](int64_t begin, int64_t end) { convolve(out, inputs, nullptr, begin, end); });
  return out;
}

ConvGradients causal_conv_backward(const at::Tensor& grad_x, const at::Tensor& grad,
                                   const ConvInputs& inputs) {
  inputs.check();
  const at::Tensor& x = inputs.x;
  check_alike(x, {grad_x, grad});
  TORCH_CHECK(grad.is_contiguous());
  const int64_t rows = x.size(0) * x.size(1);
  const int64_t grain = std::max<int64_t>(128, rows_per_task(x.size(2)));
  const at::Tensor shares =
      inputs.taps.new_empty({ceil_div(rows, grain), inputs.tap_count(), x.size(2)});
  const auto convolve = HWY_DYNAMIC_DISPATCH(pick_convolve)(x);
  device::parallel_for(rows, grain, [&](int64_t begin, int64_t end) {
    convolve(grad, inputs, Rows<float>(shares)[begin / grain], begin, end);
  });
  const at::Tensor grad_tail = inputs.tail.new_empty(inputs.tail.sizes());
  const auto convolve_back = HWY_DYNAMIC_DISPATCH(pick_convolve_back)(x);
  device::parallel_for(rows + (x.size(0) * grad_tail.size(1)), grain,
                       [&](int64_t begin, int64_t end) {
                         convolve_back(grad_x, grad_tail, grad, inputs, begin, end);
                       });
  return {.tail = grad_tail, .taps = shares.sum(0)};
}

}  // namespace meshtrain::kernels::cpu
#endif
