// The micro-kernel of our GEMM, and the sizes that follow from it.

#if defined(MESHTRAIN_KERNELS_CPU_GEMM_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHTRAIN_KERNELS_CPU_GEMM_TILE_INL_H
#undef MESHTRAIN_KERNELS_CPU_GEMM_TILE_INL_H
#else
#define MESHTRAIN_KERNELS_CPU_GEMM_TILE_INL_H
#endif

#include <array>

#include "kernels/cpu/gemm_packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {

// The micro-kernel's accumulators, its vectors of `b` and a broadcast word of `a` take 15 of 16
// registers, or 29 of AVX-512's 32.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kDepthWords = 512;
/// A block of `b` takes half of L2, which has 1 MiB or more where there is AVX-512.
constexpr int64_t kBlockColumns = kLanes == 16 ? 256 : 128;

// The floats of a packed panel. The padding takes what packing spills, and keeps the panels out of
// each other's cache sets.
constexpr int64_t a_panel_size(int64_t words) { return (words * kTileRows) + 16; }
constexpr int64_t b_panel_size(int64_t words) { return (words + 4) * kTileColumns; }

template <class T, class V>
HWY_INLINE V multiply_add(V a, V b, V sum) {
  const hn::DFromV<V> floats;
  if constexpr (kInWord<T> == 1) {
    return hn::MulAdd(a, b, sum);
  } else if constexpr (MESHTRAIN_NATIVE_BFLOAT16) {
    const hn::Repartition<hwy::bfloat16_t, hn::DFromV<V>> pairs;
    V unused = hn::Zero(floats);
    return hn::ReorderWidenMulAccumulate(floats, hn::BitCast(pairs, a), hn::BitCast(pairs, b), sum,
                                         unused);
  } else {
    const hn::RebindToUnsigned<hn::DFromV<V>> bits;
    const auto upper = [&](V words) HWY_ATTR {
      return hn::And(words, hn::BitCast(floats, hn::Set(bits, 0xFFFF0000U)));
    };
    const auto lower = [&](V words) HWY_ATTR {
      return hn::BitCast(floats, hn::ShiftLeft<16>(hn::BitCast(bits, words)));
    };
    return hn::MulAdd(lower(a), lower(b), hn::MulAdd(upper(a), upper(b), sum));
  }
}

/// The first words of the rows of `a` that a tile takes. They need not be aligned.
using TileRows = std::array<const char*, kTileRows>;

/// The micro-kernel: computes one whole tile in registers. A row's words are `kStep` apart.
/// Meanwhile it fetches two of the next tile's rows, since memory is too far to wait for.
template <class T, int64_t kStep>
HWY_NOINLINE void multiply_tile(const Rows<float>& out, bool accumulate, TileRows a, const float* b,
                                int64_t words, const char* const* ahead) {
  constexpr int64_t kUnrolled = 16;
  Vec sums[kTileRows][kTileVectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kTileRows * kTileVectors; ++i) {
    sums[i / kTileVectors][i % kTileVectors] = splat(0);
    __builtin_prefetch(out[i / kTileVectors] + (i % kTileVectors * kLanes), 0, 2);
  }
  const auto add_step = [&](int64_t step) HWY_ATTR __attribute__((always_inline)) {
    Vec columns[kTileVectors];
#pragma GCC unroll 4
    for (int64_t j = 0; j < kTileVectors; ++j)
      columns[j] = load(b + (step * kTileColumns) + (j * kLanes));
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      float word = 0;
      std::memcpy(&word,
                  (kStep == 1 ? a[i] : a[0] + (i * sizeof(word))) + (step * kStep * sizeof(word)),
                  sizeof(word));
#pragma GCC unroll 4
      for (int64_t j = 0; j < kTileVectors; ++j)
        sums[i][j] = multiply_add<T>(columns[j], splat(word), sums[i][j]);
    }
  };
  int64_t step = 0;
  for (; step + kUnrolled <= words; step += kUnrolled) {
    __builtin_prefetch(ahead[0] + (step * sizeof(float)), 0, 2);
    __builtin_prefetch(ahead[1] + (step * sizeof(float)), 0, 2);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kUnrolled; ++i) add_step(step + i);
  }
#pragma GCC unroll 1
  for (; step < words; ++step) add_step(step);
#pragma GCC unroll 24
  for (int64_t i = 0; i < kTileRows * kTileVectors; ++i) {
    float* place = out[i / kTileVectors] + (i % kTileVectors * kLanes);
    const Vec sum = sums[i / kTileVectors][i % kTileVectors];
    store(accumulate ? hn::Add(sum, load(place)) : sum, place);
  }
}

}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
