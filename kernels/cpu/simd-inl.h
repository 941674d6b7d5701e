// Vector helpers. Like every -inl.h file, this is compiled once per instruction set.
#if defined(MESHTRAIN_KERNELS_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHTRAIN_KERNELS_CPU_SIMD_INL_H
#undef MESHTRAIN_KERNELS_CPU_SIMD_INL_H
#else
#define MESHTRAIN_KERNELS_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <numbers>

#include "kernels/cpu/operands.h"

#undef MESHTRAIN_NATIVE_BFLOAT16
#if defined(HWY_NATIVE_DOT_BF16) && HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
#define MESHTRAIN_NATIVE_BFLOAT16 1
#else
#define MESHTRAIN_NATIVE_BFLOAT16 0
#endif

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The targets whose instances of a kernel this one runs. Highway has two targets with bfloat16, for
// AMD and for Intel, and their code would be the same. For float32 it would be plain AVX-512's.
#if MESHTRAIN_NATIVE_BFLOAT16 && HWY_STATIC_TARGET > HWY_AVX3 && (HWY_TARGETS & HWY_AVX3_ZEN4)
namespace for_float32 = N_AVX3;
namespace for_bfloat16 = N_AVX3_ZEN4;
#else
namespace for_float32 = cpu::HWY_NAMESPACE;
namespace for_bfloat16 = cpu::HWY_NAMESPACE;
#endif

/// The instance of a kernel's template that suits the tensor's dtype, with any further arguments.
// NOLINTBEGIN(bugprone-macro-parentheses): a template's name cannot have them
#define MESHTRAIN_FOR_DTYPE_OF(tensor, kernel, ...)            \
  ((tensor).scalar_type() == at::kFloat                        \
       ? for_float32::kernel<float __VA_OPT__(, ) __VA_ARGS__> \
       : for_bfloat16::kernel<Bfloat16 __VA_OPT__(, ) __VA_ARGS__>)
// NOLINTEND(bugprone-macro-parentheses)

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr float kLog2E = std::numbers::log2e_v<float>;

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE float sum_of_lanes(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float max_of_lanes(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vec v, float* to) { hn::StoreU(v, Floats(), to); }

HWY_INLINE Vec load(const Bfloat16* from) {
  const auto halves = hn::LoadU(hn::Rebind<uint16_t, Floats>(), &from->x);
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves)));
}

/// Rounds to nearest, ties to even.
HWY_INLINE void store(Vec v, Bfloat16* to) {
  const hn::Rebind<uint16_t, Floats> halves;
#if MESHTRAIN_NATIVE_BFLOAT16
  const auto rounded = hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, Floats>(), v);
  hn::StoreU(hn::BitCast(halves, rounded), halves, &to->x);
#else
  // A NaN's payload could carry into its sign.
  const auto bits = hn::BitCast(Words(), hn::IfThenElse(hn::Eq(v, v), v, splat(NAN)));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(Words(), 0x7FFF)));
  const auto in_range = hn::BitCast(hn::RebindToSigned<Floats>(), rounded);
  hn::StoreU(hn::DemoteTo(halves, in_range), halves, &to->x);
#endif
}

/// Reads at most `left` elements. The other lanes get `fill`.
template <class T>
HWY_INLINE Vec load(const T* from, int64_t left, float fill = 0) {
  if (HWY_LIKELY(left >= kLanes)) return load(from);
  float lanes[kLanes];
  store(splat(fill), lanes);
  for (int64_t i = 0; i < left; ++i) lanes[i] = static_cast<float>(from[i]);
  return load(lanes);
}

/// Writes at most `left` elements.
template <class T>
HWY_INLINE void store(Vec v, T* to, int64_t left) {
  if (HWY_LIKELY(left >= kLanes)) {
    store(v, to);
    return;
  }
  T lanes[kLanes];
  store(v, lanes);
  for (int64_t i = 0; i < left; ++i) to[i] = lanes[i];
}

/// Transposes 32-bit words. Both sizes are multiples of 4.
HWY_INLINE void transpose(const Rows<const float>& from, int64_t rows, int64_t columns,
                          const Rows<float>& to) {
  const hn::Full128<float> four;
  const hn::Full128<uint64_t> two;
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t column = 0; column < columns; column += 4) {
      hn::Vec<decltype(two)> pairs[4];
      for (int64_t i = 0; i < 4; i += 2) {
        const auto upper = hn::LoadU(four, from[row + i] + column);
        const auto lower = hn::LoadU(four, from[row + i + 1] + column);
        pairs[i / 2] = hn::BitCast(two, hn::InterleaveLower(four, upper, lower));
        pairs[2 + (i / 2)] = hn::BitCast(two, hn::InterleaveUpper(four, upper, lower));
      }
      for (int64_t i = 0; i < 4; i += 2) {
        hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, pairs[i], pairs[i + 1])), four,
                   to[column + i] + row);
        hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, pairs[i], pairs[i + 1])), four,
                   to[column + i + 1] + row);
      }
    }
  }
}

/// 2^f on [-1/2, 1/2], from a minimax fit of (2^f - 1) / f.
template <class Destination>
HWY_INLINE Vec exp2_of_fraction(Vec f) {
  Vec p;
  if constexpr (std::is_same_v<Destination, float>) {
    p = hn::MulAdd(splat(0.00132647271F), f, splat(0.00967151286F));
    p = hn::MulAdd(p, f, splat(0.0555073375F));
    p = hn::MulAdd(p, f, splat(0.240222421F));
    p = hn::MulAdd(p, f, splat(0.693146978F));  // NOLINT(modernize-use-std-numbers): not ln 2
  } else {
    p = hn::MulAdd(splat(0.0550089297F), f, splat(0.242210972F));
    p = hn::MulAdd(p, f, splat(0.693282929F));  // NOLINT(modernize-use-std-numbers): not ln 2
  }
  return hn::MulAdd(p, f, splat(1));
}

/// 2^x for x below 128. Below -127 it is exactly 0, given that `parallel_for` flushes denormals.
/// The relative error is 2e-7, or 1e-4 where the result is bound for bfloat16.
template <class Destination = float>
HWY_INLINE Vec exp2(Vec x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // AVX-512 splits a number and scales one in an instruction each. The fraction of -inf is 0.
  const Vec fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
  return Vec{_mm512_maskz_scalef_ps(0xFFFF, exp2_of_fraction<Destination>(fraction).raw,
                                    hn::Sub(x, fraction).raw)};
#else
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  const Vec shifter = splat(0x1.8p23F + 127);
  x = hn::Max(splat(-127), x);  // in this order a NaN survives
  const Vec shifted = hn::Add(x, shifter);
  const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted)));
  return hn::Mul(exp2_of_fraction<Destination>(hn::Sub(x, hn::Sub(shifted, shifter))), power);
#endif
}

template <class T>
HWY_INLINE Vec sigmoid(Vec x) {
  const Vec exponent = hn::Min(splat(126), hn::Mul(x, splat(-kLog2E)));
  return hn::Div(splat(1), hn::Add(splat(1), exp2<T>(exponent)));
}

}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
