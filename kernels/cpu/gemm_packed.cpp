// Our GEMM, for float32 and bfloat16 on every instruction set. As in Goto and van de Geijn 2008, a
// packed block of `b` stays in L2 while the rows of `a` stream past it, six at a time. Those are
// read where they lie, and are packed only if `a` is transposed.
//
// An element is summed in the order of the depth, in blocks that depend on the depth alone. So its
// bits do not depend on the other rows and columns, on the operands' layouts or on the threads.

#include <array>
#include <utility>

#include "device/cpu.h"
#include "device/simd_targets.h"
#include "device/threads.h"
#include "kernels/cpu/gemm.h"
#include "kernels/fixed_order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm_packed.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRowColumns = 8;

/// The micro-kernel for a single row, as in generation, where packing would take longer than the
/// product. It transposes the lines of `b` in registers, which keeps the order of each sum.
/// Meanwhile it fetches the lines that follow `ahead`, as one stream.
template <class T>
HWY_NOINLINE void multiply_row(float* out, const T* a, const T* const* b, Span depth,
                               const T* ahead) {
  const FourWords four;
  hn::Vec<FourWords> sums[2] = {hn::Zero(four), hn::Zero(four)};
  for (int64_t step = depth.begin; step < depth.end(); step += 4 * kInWord<T>) {
    __builtin_prefetch(ahead + (step * kRowColumns), 0, 2);
    __builtin_prefetch(ahead + (step * kRowColumns) + (64 / sizeof(T)), 0, 2);
    hn::Vec<FourWords> columns[2][4];
    load_transposed(b, step, columns[0]);
    load_transposed(b + 4, step, columns[1]);
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) {
      float word = 0;
      std::memcpy(&word, a + step + (i * kInWord<T>), sizeof(word));
      sums[0] = multiply_add<T>(columns[0][i], hn::Set(four, word), sums[0]);
      sums[1] = multiply_add<T>(columns[1][i], hn::Set(four, word), sums[1]);
    }
  }
  hn::StoreU(sums[0], four, out);
  hn::StoreU(sums[1], four, out + 4);
}

/// `to = tile + from`, for a tile at an edge or of another dtype. `from` may be null.
template <class From, class To>
void finish_tile(const float* tile, int64_t rows, int64_t columns, const Rows<From>& from,
                 const Rows<To>& to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Vec sum = load(tile + (i * kTileColumns) + j);
      store(from[i] == nullptr ? sum : hn::Add(sum, load(from[i] + j, columns - j)), to[i] + j,
            columns - j);
    }
  }
}

/// One thread's part of a GEMM, from operands of type T.
template <class T, class Out>
struct Task {
  static constexpr bool kRounds = !std::is_same_v<Out, float>;

  /// Where a block of the depth lies, and what it is added to.
  struct Pass {
    Span depth;
    bool is_first;
    bool is_last;
    bool packs_a;
  };

  void run() const {
    if (rows.size == 1 && a.runs_along_depth && b.runs_along_depth &&
        depth % (4 * kInWord<T>) == 0) {
      run_one_row();
      return;
    }
    const int64_t blocks = ceil_div(columns.size, kBlockColumns);
    for (int64_t i = 0; i < passes(); ++i) {
      const Pass pass = pass_at(i);
      if (pass.packs_a) pack<kTileRows>(a, rows, pass.depth, a_panels);
      for (int64_t j = 0; j < blocks; ++j) {
        const Span block = columns.part(j, blocks, kTileColumns);
        pack<kTileColumns>(b, block, pass.depth, b_panels);
        multiply_block(pass, block);
      }
    }
  }

  void run_one_row() const {
    HWY_ALIGN float sums[kTileColumns] = {};
    for (int64_t column = columns.begin; column < columns.end(); column += kRowColumns) {
      const int64_t width = std::min(kRowColumns, columns.end() - column);
      const T* lines[kRowColumns];
      for (int64_t j = 0; j < kRowColumns; ++j) lines[j] = b.line(column + std::min(j, width - 1));
      for (int64_t i = 0; i < passes(); ++i) {
        const Pass pass = pass_at(i);
        multiply_row(sums, a.line(rows.begin), lines, pass.depth,
                     lines[kRowColumns - 1] + b.stride);
        add_tile(pass, sums, 1, width, {out[rows.begin] + column, out_stride()}, 0,
                 column - columns.begin);
      }
    }
  }

  [[nodiscard]] int64_t passes() const { return ceil_div(depth, kDepthWords * kInWord<T>); }

  [[nodiscard]] Pass pass_at(int64_t index) const {
    const Span part = Span{0, depth}.part(index, passes(), 16 * kInWord<T>);
    return {.depth = part,
            .is_first = index == 0,
            .is_last = index + 1 == passes(),
            .packs_a = !a.runs_along_depth || part.size % kInWord<T> != 0};
  }

  /// Rows past the end repeat the last. Of a packed panel, it gives six runs that cover it.
  [[nodiscard]] TileRows rows_at(const Pass& pass, int64_t first) const {
    TileRows starts;
    const int64_t words = ceil_div(pass.depth.size, kInWord<T>);
    for (int64_t i = 0; i < kTileRows; ++i) {
      const int64_t row = std::min(first + i, rows.size - 1);
      starts[i] = pass.packs_a
                      ? reinterpret_cast<const char*>(a_panels[row / kTileRows] + (i * words))
                      : reinterpret_cast<const char*>(a.line(rows.begin + row) + pass.depth.begin);
    }
    return starts;
  }

  void multiply_block(const Pass& pass, Span block) const {
    const auto multiply = pass.packs_a ? multiply_tile<T, kTileRows> : multiply_tile<T, 1>;
    const int64_t words = ceil_div(pass.depth.size, kInWord<T>);
    HWY_ALIGN float spare[kTileRows * kTileColumns];
    TileRows next = rows_at(pass, 0);
    for (int64_t row = 0; row < rows.size; row += kTileRows) {
      const TileRows own = std::exchange(next, rows_at(pass, row + kTileRows));
      for (int64_t panel = 0; panel * kTileColumns < block.size; ++panel) {
        const int64_t column = block.begin + (panel * kTileColumns);
        const int64_t height = std::min(kTileRows, rows.size - row);
        const int64_t width = std::min(kTileColumns, block.end() - column);
        const char* const* ahead = &next[std::min(2 * panel, kTileRows - 2)];
        const Rows<Out> place(out[rows.begin + row] + column, out_stride());
        if constexpr (!kRounds) {
          if (height == kTileRows && width == kTileColumns) {
            multiply(place, accumulate || !pass.is_first, own, b_panels[panel], words, ahead);
            continue;
          }
        } else if (pass.is_last) {
          for (int64_t i = 0; i < height; ++i) {
            for (int64_t j = 0; j < width; j += 32) __builtin_prefetch(place[i] + j, 0, 2);
          }
        }
        multiply({spare, kTileColumns}, false, own, b_panels[panel], words, ahead);
        add_tile(pass, spare, height, width, place, row, column - columns.begin);
      }
    }
  }

  /// A result in bfloat16 is rounded once. Until its last pass it is kept in `unrounded`.
  void add_tile(const Pass& pass, const float* tile, int64_t height, int64_t width,
                const Rows<Out>& place, int64_t row, int64_t column) const {
    const Rows<Out> before = accumulate || !pass.is_first ? place : Rows<Out>(nullptr, 0);
    if (!kRounds || (pass.is_first && pass.is_last)) {
      finish_tile(tile, height, width, before, place);
      return;
    }
    const Rows<float> kept(unrounded + (row * columns.size) + column, columns.size);
    if (pass.is_first) {
      finish_tile(tile, height, width, before, kept);
    } else if (pass.is_last) {
      finish_tile(tile, height, width, kept, place);
    } else {
      finish_tile(tile, height, width, kept, kept);
    }
  }

  [[nodiscard]] int64_t out_stride() const { return out[1] - out[0]; }

  Rows<Out> out;
  bool accumulate;
  Operand<T> a;
  Operand<T> b;
  Span rows;
  Span columns;
  int64_t depth;
  Rows<float> a_panels;
  Rows<float> b_panels;
  float* unrounded;
};

template <class T, class Out>
void multiply_in_tasks(const GemmShape& shape, const GemmData& data,
                       const AllocateScratch& allocate_scratch) {
  const auto operand = [](const MatrixLayout& layout, const void* values, const int64_t* index,
                          bool rows_are_outer) {
    const bool by_rows = layout.column_stride == 1 && layout.row_stride >= layout.columns;
    return Operand<T>{.data = static_cast<const T*>(values),
                      .stride = by_rows ? layout.row_stride : layout.column_stride,
                      .index = index,
                      .runs_along_depth = by_rows == rows_are_outer};
  };
  const Operand<T> a = operand(shape.a, data.a, data.a_rows, true);
  const Operand<T> b = operand(shape.b, data.b, data.b_rows, false);
  const int64_t depth = shape.a.columns;
  const int64_t words = std::min(kDepthWords, round_up(ceil_div(depth, kInWord<T>), 16));
  const bool keeps_sums = Task<T, Out>::kRounds && depth > kDepthWords * kInWord<T>;
  const bool streams = a.runs_along_depth;
  // Below this many multiplications, waking a thread takes longer than it saves.
  constexpr double kWorkPerThread = 1 << 18;
  const double work = static_cast<double>(shape.out.rows + kTileRows) *
                      static_cast<double>(shape.out.columns * depth);
  const auto threads =
      static_cast<int64_t>(std::clamp<double>(work / kWorkPerThread, 1, shape.threads));
  const int64_t widest_packed = keeps_sums ? 1024 : 4096;
  const TaskGrid grid = TaskGrid::for_threads(
      {.size = shape.out.rows, .tile = kTileRows, .longest = streams ? 2052 : 1026, .packing = 32},
      {.size = shape.out.columns,
       .tile = kTileColumns,
       .longest = streams ? kBlockColumns : widest_packed,
       .packing = streams ? 8 : 32},
      threads);

  const int64_t row_tiles = ceil_div(ceil_div(shape.out.rows, kTileRows), grid.down);
  const int64_t column_tiles = ceil_div(ceil_div(shape.out.columns, kTileColumns), grid.across);
  const int64_t a_panel = a_panel_size(words);
  const int64_t b_panel = b_panel_size(words);
  const int64_t a_size = streams && depth % kInWord<T> == 0 ? 0 : row_tiles * a_panel;
  const int64_t b_size = std::min(column_tiles, kBlockColumns / kTileColumns) * b_panel;
  const int64_t each =
      a_size + b_size + (keeps_sums ? row_tiles * kTileRows * column_tiles * kTileColumns : 0);
  const int64_t tasks = grid.down * grid.across;
  const int64_t workers = threads == 1 ? 1 : std::min<int64_t>(tasks, shape.threads);
  const Rows scratch(static_cast<float*>(allocate_scratch(workers * each * sizeof(float))), each);
  device::parallel_for(tasks, threads == 1 ? tasks : 1, [&](int64_t begin, int64_t end) HWY_ATTR {
    float* own = scratch[device::thread_index()];
    for (int64_t task = begin; task < end; ++task) {
      Task<T, Out>{
          .out = {static_cast<Out*>(data.out), shape.out.row_stride},
          .accumulate = shape.accumulate,
          .a = a,
          .b = b,
          .rows = Span{0, shape.out.rows}.part(task / grid.across, grid.down, kTileRows),
          .columns = Span{0, shape.out.columns}.part(task % grid.across, grid.across, kTileColumns),
          .depth = depth,
          .a_panels = {own + b_size, a_panel},
          .b_panels = {own, b_panel},
          .unrounded = own + b_size + a_size}
          .run();
    }
  });
}

auto pick_multiply(const GemmShape& shape) {
  if (!shape.a.bfloat16) return multiply_in_tasks<float, float>;
  return shape.out.bfloat16 ? multiply_in_tasks<Bfloat16, Bfloat16>
                            : multiply_in_tasks<Bfloat16, float>;
}

bool multiplies_bfloat16() { return MESHTRAIN_NATIVE_BFLOAT16 != 0; }

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_multiply);
HWY_EXPORT(multiplies_bfloat16);

bool has_packed_gemm(bool bfloat16) {
  return FixedOrder::is_on() ||
         !(bfloat16 && HWY_DYNAMIC_DISPATCH(multiplies_bfloat16)() && device::cpu_has_amx());
}

bool packed_gemm(const GemmShape& shape, const GemmData& data,
                 const AllocateScratch& allocate_scratch) {
  const bool bfloat16 = shape.a.bfloat16;
  if (shape.b.bfloat16 != bfloat16 || (shape.out.bfloat16 && !bfloat16) ||
      !has_packed_gemm(bfloat16))
    return false;
  const auto multiply = HWY_DYNAMIC_DISPATCH(pick_multiply)(shape);
  if (shape.out.column_stride != 1) {  // out^T = b^T a^T
    multiply({shape.out.transposed(), shape.b.transposed(), shape.a.transposed(), shape.accumulate,
              shape.threads},
             {data.out, data.b, data.a, data.b_rows, data.a_rows}, allocate_scratch);
  } else {
    multiply(shape, data, allocate_scratch);
  }
  return true;
}

bool packed_gemm(const GemmShape& shape, void* out, void* a, void* b,
                 const AllocateScratch& allocate_scratch) {
  return packed_gemm(shape, {.out = out, .a = a, .b = b}, allocate_scratch);
}

}  // namespace meshtrain::kernels::cpu
#endif
