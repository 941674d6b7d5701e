#include "device/peak_flops.h"

#include <algorithm>
#include <string>

#include "device/cpu.h"
#include "device/simd_targets.h"
#include "diagnostics/stopwatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/peak_flops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace meshtrain::device::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Enough independent accumulators to hide the latency of two FMA units, within 16 registers.
constexpr int kChains = 12;
constexpr int kRounds = 10000;

template <bool kBfloat16>
double run_chains(float seed, float* sink) {
  const hn::ScalableTag<float> d;
  const auto factor = hn::Set(d, seed);
  hn::Vec<decltype(d)> sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = hn::Set(d, seed * static_cast<float>(i));
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) {
      if constexpr (kBfloat16) {
        const auto pairs = hn::BitCast(hn::ScalableTag<hwy::bfloat16_t>(), factor);
        auto unused = hn::Zero(d);
        sum = hn::ReorderWidenMulAccumulate(d, pairs, pairs, sum, unused);
      } else {
        sum = hn::MulAdd(sum, factor, factor);
      }
    }
  }
  for (const auto& sum : sums) *sink += hn::GetLane(sum);
  return (kBfloat16 ? 4.0 : 2.0) * kChains * kRounds * static_cast<double>(hn::Lanes(d));
}

/// Returns the FLOPs that it did.
double multiply_add([[maybe_unused]] bool bfloat16, float seed, float* sink) {
#if defined(HWY_NATIVE_DOT_BF16) && HWY_NATIVE_DOT_BF16
  if (bfloat16) return run_chains<true>(seed, sink);
#endif
  return run_chains<false>(seed, sink);
}

}  // namespace
}  // namespace meshtrain::device::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::device {
namespace {

HWY_EXPORT(multiply_add);

double vector_peak(bool bfloat16) {
  double best = 0;
  float sink = 0;
  const Stopwatch total;
  for (int window = 0; window < 20 || total.seconds() < 0.01; ++window) {
    const Stopwatch stopwatch;
    const double flops = HWY_DYNAMIC_DISPATCH(multiply_add)(bfloat16, 0.5F, &sink);
    best = std::max(best, flops / stopwatch.seconds());
  }
  return best;
}

}  // namespace

double measure_core_peak_flops(c10::ScalarType dtype) {
  const double float32 = vector_peak(false);
  if (dtype != c10::kBFloat16) return float32;
  // AMX does 1,024 FLOPs a cycle where the two AVX-512 units beside it do 64.
  return cpu_has_amx() ? 16 * float32 : std::max(float32, vector_peak(true));
}

}  // namespace meshtrain::device
#endif
