// A cache-blocked float32 GEMM (Goto and van de Geijn 2008). A slab of `b` is packed once and
// shared through the last-level cache, a task's block of `a` stays in L2, and one panel of the slab
// in L1. The order of summation depends only on the depth (K).

#include <cstring>

#include "device/simd_targets.h"
#include "device/threads.h"
#include "kernels/cpu/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm_packed.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

bool is_packed_target() { return HWY_TARGET == HWY_AVX2; }

#if HWY_TARGET == HWY_AVX2

// The micro-kernel's tile: 12 accumulators, 2 vectors of `b` and a broadcast element of `a` use 15
// of the 16 registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileColumns = 2 * kLanes;
constexpr int64_t kDepth = 256;
constexpr int64_t kBlockRows = 24 * kTileRows;
constexpr int64_t kSlabColumns = 2048;
/// Off a multiple of 4 KiB, so that the rows of a tile fall into different sets of the cache.
constexpr int64_t kPaddedDepth = kDepth + 16;

/// A window of a matrix. One of its strides is 1.
struct Block {
  [[nodiscard]] float* at(int64_t row, int64_t column) const {
    return data + (row * row_stride) + (column * column_stride);
  }
  [[nodiscard]] Block part(int64_t row, int64_t most_rows, int64_t column,
                           int64_t most_columns) const {
    return {.data = at(row, column),
            .rows = std::min(most_rows, rows - row),
            .columns = std::min(most_columns, columns - column),
            .row_stride = row_stride,
            .column_stride = column_stride};
  }

  float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

Block block_of(void* data, const MatrixLayout& layout) {
  return {.data = static_cast<float*>(data),
          .rows = layout.rows,
          .columns = layout.columns,
          .row_stride = layout.row_stride,
          .column_stride = layout.column_stride};
}

/// Packs `from` into zero-padded panels of [rows][kWidth], `panel_size` apart.
template <int64_t kWidth>
void pack_panels(const Block& from, float* to, int64_t panel_size) {
  const int64_t whole = from.columns / kWidth * kWidth;
  int64_t done_rows = from.rows;
  if (from.column_stride == 1) {
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t column = 0; column < whole; column += kWidth) {
        std::memcpy(to + (column / kWidth * panel_size) + (row * kWidth), from.at(row, column),
                    kWidth * sizeof(float));
      }
    }
  } else {
    done_rows = kWidth % 4 == 0 ? from.rows / 4 * 4 : 0;
    for (int64_t column = 0; column < whole; column += kWidth) {
      transpose({from.at(0, column), from.column_stride}, kWidth, done_rows,
                {to + (column / kWidth * panel_size), kWidth});
    }
  }
  for (int64_t column = 0; column < from.columns; column += kWidth) {
    float* panel = to + (column / kWidth * panel_size);
    for (int64_t row = column < whole ? done_rows : 0; row < from.rows; ++row) {
      for (int64_t i = 0; i < kWidth; ++i) {
        panel[(row * kWidth) + i] = column + i < from.columns ? *from.at(row, column + i) : 0;
      }
    }
  }
}

/// Packs a block of `a`. The micro-kernel broadcasts its elements, so it needs no transpose.
void pack_block(const Block& a, float* to) {
  if (a.column_stride != 1) {
    pack_panels<kTileRows>({.data = a.data,
                            .rows = a.columns,
                            .columns = a.rows,
                            .row_stride = a.column_stride,
                            .column_stride = a.row_stride},
                           to, kTileRows * kPaddedDepth);
    return;
  }
  for (int64_t row = 0; row < a.rows; ++row) {
    std::copy_n(a.at(row, 0), a.columns, to + (row * kPaddedDepth));
  }
  std::fill(to + (a.rows * kPaddedDepth), to + (round_up(a.rows, kTileRows) * kPaddedDepth), 0.0F);
}

/// The micro-kernel: computes one tile of `out` in registers.
template <int64_t kRowStride, int64_t kDepthStride>
HWY_NOINLINE void multiply_tile(const Block& out, const float* a, const float* b, int64_t depth,
                                bool accumulate) {
  Vec sums[kTileRows][2];
#pragma GCC unroll 6
  for (int64_t i = 0; i < kTileRows; ++i) {
    sums[i][0] = sums[i][1] = splat(0);
    __builtin_prefetch(out.at(i, 0));
    __builtin_prefetch(out.at(i, kTileColumns - 1));
  }
#pragma GCC unroll 4
  for (int64_t step = 0; step < depth; ++step, a += kDepthStride, b += kTileColumns) {
    const Vec left = load(b);
    const Vec right = load(b + kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      const Vec factor = splat(a[i * kRowStride]);
      sums[i][0] = hn::MulAdd(left, factor, sums[i][0]);
      sums[i][1] = hn::MulAdd(right, factor, sums[i][1]);
    }
  }
#pragma GCC unroll 12
  for (int64_t i = 0; i < kTileRows * 2; ++i) {
    float* place = out.at(i / 2, i % 2 * kLanes);
    store(accumulate ? hn::Add(sums[i / 2][i % 2], load(place)) : sums[i / 2][i % 2], place);
  }
}

void multiply_block(const Block& out, const float* a, bool a_by_rows, const float* b, int64_t depth,
                    bool accumulate) {
  const auto multiply = a_by_rows ? multiply_tile<kPaddedDepth, 1> : multiply_tile<1, kTileRows>;
  float spare[kTileRows * kTileColumns];
  const Block whole_tile{.data = spare, .row_stride = kTileColumns, .column_stride = 1};
  for (int64_t column = 0; column < out.columns; column += kTileColumns) {
    const float* panel = b + (column * kPaddedDepth);
    for (int64_t row = 0; row < out.rows; row += kTileRows) {
      const Block tile = out.part(row, kTileRows, column, kTileColumns);
      if (tile.rows == kTileRows && tile.columns == kTileColumns) {
        multiply(tile, a + (row * kPaddedDepth), panel, depth, accumulate);
        continue;
      }
      multiply(whole_tile, a + (row * kPaddedDepth), panel, depth, false);
      for (int64_t i = 0; i < tile.rows; ++i) {
        for (int64_t j = 0; j < tile.columns; ++j) {
          *tile.at(i, j) = *whole_tile.at(i, j) + (accumulate ? *tile.at(i, j) : 0);
        }
      }
    }
  }
}

/// Returns a block size that splits `total` about evenly: a multiple of `unit`, at most `most`, and
/// aiming at a block count that is a multiple of `sharers`.
int64_t even_part(int64_t total, int64_t most, int64_t unit, int64_t sharers = 1) {
  return round_up(ceil_div(total, round_up(ceil_div(total, most), sharers)), unit);
}

void multiply_slab(const Block& out, const Block& a, const Block& b, bool accumulate, float* slab,
                   const Rows<float>& blocks) {
  constexpr int64_t kColumnsToPack = 8 * kTileColumns;
  device::parallel_for(b.columns, kColumnsToPack, [&](int64_t begin, int64_t end) HWY_ATTR {
    pack_panels<kTileColumns>(b.part(0, b.rows, begin, end - begin), slab + (begin * kPaddedDepth),
                              kTileColumns * kPaddedDepth);
  });
  // Columns are split too only where there are too few rows, since each part packs `a` again.
  const int64_t threads = device::thread_count();
  const int64_t column_parts = ceil_div(threads, ceil_div(out.rows, kBlockRows));
  const int64_t columns = round_up(ceil_div(out.columns, column_parts), kTileColumns);
  const int64_t rows = even_part(out.rows, kBlockRows, kTileRows, column_parts == 1 ? threads : 1);
  const int64_t across = ceil_div(out.columns, columns);
  device::parallel_for(ceil_div(out.rows, rows) * across, 1, [&](int64_t task, int64_t) HWY_ATTR {
    const int64_t row = task / across * rows;
    const int64_t column = task % across * columns;
    float* block = blocks[device::thread_index()];
    pack_block(a.part(row, rows, 0, a.columns), block);
    multiply_block(out.part(row, rows, column, columns), block, a.column_stride == 1,
                   slab + (column * kPaddedDepth), a.columns, accumulate);
  });
}

bool multiply_packed(const GemmShape& shape, void* out_data, void* a_data, void* b_data,
                     const AllocateScratch& allocate_scratch) {
  const Block out = block_of(out_data, shape.out);
  const Block a = block_of(a_data, shape.a);
  const Block b = block_of(b_data, shape.b);
  const int64_t columns = even_part(out.columns, kSlabColumns, kTileColumns);
  const int64_t depth = even_part(a.columns, kDepth, 4);
  auto* slab = static_cast<float*>(
      allocate_scratch((columns + (shape.threads * kBlockRows)) * kPaddedDepth * sizeof(float)));
  const Rows blocks(slab + (columns * kPaddedDepth), kBlockRows * kPaddedDepth);
  for (int64_t column = 0; column < out.columns; column += columns) {
    for (int64_t step = 0; step < a.columns; step += depth) {
      multiply_slab(out.part(0, out.rows, column, columns), a.part(0, a.rows, step, depth),
                    b.part(step, depth, column, columns), shape.accumulate || step > 0, slab,
                    blocks);
    }
  }
  return true;
}

#else

bool multiply_packed(const GemmShape& /*shape*/, void* /*out*/, void* /*a*/, void* /*b*/,
                     const AllocateScratch& /*allocate_scratch*/) {
  return false;
}

#endif

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(is_packed_target);
HWY_EXPORT(multiply_packed);

bool has_packed_gemm(bool bfloat16) {
  return !bfloat16 && HWY_DYNAMIC_DISPATCH(is_packed_target)();
}

bool packed_gemm(const GemmShape& shape, void* out, void* a, void* b,
                 const AllocateScratch& allocate_scratch) {
  if (shape.a.bfloat16 || shape.b.bfloat16 || shape.out.bfloat16 || shape.out.column_stride != 1 ||
      shape.out.rows < kFewestPackedRows) {
    return false;
  }
  return HWY_DYNAMIC_DISPATCH(multiply_packed)(shape, out, a, b, allocate_scratch);
}

}  // namespace meshtrain::kernels::cpu
#endif
