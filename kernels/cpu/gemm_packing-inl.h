// Packs the operands of our GEMM into panels of 32-bit words. A word is one float, or two bfloat16
// values that are neighbours along the depth, which is what one lane of `vdpbf16ps` multiplies.

#if defined(MESHTRAIN_KERNELS_CPU_GEMM_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHTRAIN_KERNELS_CPU_GEMM_PACKING_INL_H
#undef MESHTRAIN_KERNELS_CPU_GEMM_PACKING_INL_H
#else
#define MESHTRAIN_KERNELS_CPU_GEMM_PACKING_INL_H
#endif

#include <cstring>

#include "kernels/cpu/gemm_plan.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {

template <class T>
constexpr int64_t kInWord = 4 / sizeof(T);

/// An operand as its contiguous lines. It has a depth, and an outer dimension: the rows of `a`, or
/// the columns of `b`.
template <class T>
struct Operand {
  [[nodiscard]] const T* line(int64_t i) const {
    return data + ((index == nullptr ? i : index[i]) * stride);
  }

  const T* data;
  int64_t stride;
  const int64_t* index;   ///< null, or where each line is
  bool runs_along_depth;  ///< or else a line is one position of the depth
};

/// The word that starts at `from`, of whose values only `left` may be read.
template <class T>
HWY_INLINE void copy_word(const T* from, int64_t left, float* to) {
  uint32_t word = 0;
  std::memcpy(&word, from, left >= kInWord<T> ? sizeof(word) : sizeof(T));
  std::memcpy(to, &word, sizeof(word));
}

using FourWords = hn::Full128<float>;

/// Loads 4 words from each of 4 lines, so that a vector has one word of every line.
template <class T>
HWY_INLINE void load_transposed(const T* const* lines, int64_t offset, hn::Vec<FourWords>* to) {
  const hn::Full128<uint8_t> bytes;
  const FourWords four;
  const hn::Full128<uint64_t> two;
  hn::Vec<FourWords> rows[4];
  for (int64_t i = 0; i < 4; ++i)
    rows[i] =
        hn::BitCast(four, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(lines[i] + offset)));
  const hn::Vec<decltype(two)> pairs[4] = {
      hn::BitCast(two, hn::InterleaveLower(four, rows[0], rows[1])),
      hn::BitCast(two, hn::InterleaveLower(four, rows[2], rows[3])),
      hn::BitCast(two, hn::InterleaveUpper(four, rows[0], rows[1])),
      hn::BitCast(two, hn::InterleaveUpper(four, rows[2], rows[3]))};
  for (int64_t i = 0; i < 4; i += 2) {
    to[i] = hn::BitCast(four, hn::InterleaveLower(two, pairs[i], pairs[i + 1]));
    to[i + 1] = hn::BitCast(four, hn::InterleaveUpper(two, pairs[i], pairs[i + 1]));
  }
}

template <class T>
HWY_INLINE void transpose_words(const T* const* lines, int64_t offset, float* to, int64_t stride) {
  hn::Vec<FourWords> steps[4];
  load_transposed(lines, offset, steps);
  for (int64_t i = 0; i < 4; ++i) hn::StoreU(steps[i], FourWords(), to + (i * stride));
}

template <class T, int64_t kWidth>
void pack_by_transposing(const Operand<T>& from, Span outer, Span depth,
                         const Rows<float>& panels) {
  constexpr int64_t kGroup = kWidth % 4 == 0 ? 4 : 1;
  constexpr int64_t kInCacheLine = 64 / sizeof(T);
  const auto line = [&](int64_t i) HWY_ATTR {
    return from.line(outer.begin + std::min(i, outer.size - 1)) + depth.begin;
  };
  for (int64_t first = 0; first < round_up(outer.size, kWidth); first += kGroup) {
    const T* lines[kGroup];
    const T* later[kGroup];
    for (int64_t i = 0; i < kGroup; ++i) {
      lines[i] = line(first + i);
      later[i] = line(first + i + (2 * kGroup));
    }
    float* to = panels[first / kWidth] + (first % kWidth);
    int64_t step = 0;
    if constexpr (kGroup == 4) {
      for (; step + kInCacheLine <= depth.size; step += kInCacheLine) {
        for (const T* next : later) __builtin_prefetch(next + step);
        for (int64_t i = step; i < step + kInCacheLine; i += 4 * kInWord<T>)
          transpose_words(lines, i, to + (i / kInWord<T> * kWidth), kWidth);
      }
    }
    for (; step < depth.size; step += kInWord<T>) {
      for (int64_t i = 0; i < kGroup; ++i)
        copy_word(lines[i] + step, depth.size - step, to + (step / kInWord<T> * kWidth) + i);
    }
  }
}

/// Reads at most `left` values into the low halves of words, or into whole ones. The rest is zero.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_bits(D words, const T* from, int64_t left) {
  using Bits = hwy::UnsignedFromSize<sizeof(T)>;
  const hn::Rebind<Bits, D> narrow;
  constexpr auto kCount = static_cast<int64_t>(hn::MaxLanes(D()));
  const auto* bits = reinterpret_cast<const Bits*>(from);
  Bits few[kCount];
  if (HWY_UNLIKELY(left < kCount)) {
    std::fill_n(few, kCount, 0);
    if (left > 0) std::memcpy(few, from, left * sizeof(T));
    bits = few;
  }
  if constexpr (kInWord<T> == 2) {
    return hn::PromoteTo(words, hn::LoadU(narrow, bits));
  } else {
    return hn::LoadU(words, bits);
  }
}

/// The words at `column` of lines that have `width` values. Only `lines_left` may be read.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_words(D words, const T* const* lines, int64_t lines_left, int64_t column,
                                 int64_t width) {
  const auto lower = load_bits(words, lines[0] + column, width - column);
  if constexpr (kInWord<T> == 2) {
    const auto upper = load_bits(words, lines[1] + column, lines_left > 1 ? width - column : 0);
    return hn::Or(lower, hn::ShiftLeft<16>(upper));
  } else {
    return lower;
  }
}

/// Where a vector is wider than a panel, it spills into the next step's place, which is written
/// later, or into the padding after the last.
template <class T, int64_t kWidth>
void pack_by_copying(const Operand<T>& from, Span outer, Span depth, const Rows<float>& panels) {
  const hn::CappedTag<uint32_t, kWidth <= 8 ? 8 : kLanes> words;
  constexpr auto kCount = static_cast<int64_t>(hn::MaxLanes(words));
  // So many lines at a time, which are far apart, while as many more are on their way.
  constexpr int64_t kGroup = 8;
  for (int64_t first = 0; first < depth.size; first += kGroup) {
    const int64_t count = std::min(kGroup, depth.size - first);
    const T* lines[2 * kGroup];
    for (int64_t i = 0; i < 2 * kGroup; ++i)
      lines[i] = from.line(depth.begin + std::min(first + i, depth.size - 1)) + outer.begin;
    for (int64_t column = 0, prefetched = 0; column < outer.size; column += kWidth) {
      for (; prefetched < column + kWidth; prefetched += 64 / sizeof(T)) {
        for (int64_t i = kGroup; i < 2 * kGroup; ++i)
          __builtin_prefetch(lines[i] + prefetched, 0, 2);
      }
      auto* to =
          reinterpret_cast<uint32_t*>(panels[column / kWidth] + (first / kInWord<T> * kWidth));
      for (int64_t i = 0; i < count; i += kInWord<T>, to += kWidth) {
        for (int64_t lane = 0; lane < kWidth; lane += kCount) {
          hn::StoreU(load_words(words, lines + i, count - i, column + lane, outer.size), words,
                     to + lane);
        }
      }
    }
  }
}

/// Packs a block into panels of [words of depth][kWidth]. An odd depth is padded with zero.
template <int64_t kWidth, class T>
HWY_NOINLINE void pack(const Operand<T>& from, Span outer, Span depth, const Rows<float>& panels) {
  if (from.runs_along_depth) {
    pack_by_transposing<T, kWidth>(from, outer, depth, panels);
  } else {
    pack_by_copying<T, kWidth>(from, outer, depth, panels);
  }
}

}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
