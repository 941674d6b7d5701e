// Small float32 matrices in a thread's scratch memory, and their algebra. Both sizes of a matrix
// are multiples of `kDenseBlock`, so no loop has a remainder.
#if defined(MESHTRAIN_KERNELS_CPU_DENSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHTRAIN_KERNELS_CPU_DENSE_INL_H
#undef MESHTRAIN_KERNELS_CPU_DENSE_INL_H
#else
#define MESHTRAIN_KERNELS_CPU_DENSE_INL_H
#endif

#include "kernels/cpu/tiles-inl.h"
#include "kernels/matmul.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE::dense {

constexpr int64_t kDenseBlock = 16;

/// The left factor of a product, which may have any strides.
struct Factor {
  [[nodiscard]] Factor from(int64_t row, int64_t column) const {
    return {.data = data + (row * row_stride) + (column * column_stride),
            .row_stride = row_stride,
            .column_stride = column_stride};
  }

  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

/// A contiguous row-major matrix.
struct Matrix {
  float* operator[](int64_t row) const { return data + (row * columns); }
  [[nodiscard]] int64_t size() const { return rows * columns; }
  [[nodiscard]] Matrix slice(int64_t first, int64_t count) const {
    return {.data = (*this)[first], .rows = count, .columns = columns};
  }
  [[nodiscard]] Factor plain() const {
    return {.data = data, .row_stride = columns, .column_stride = 1};
  }
  [[nodiscard]] Factor transposed() const {
    return {.data = data, .row_stride = 1, .column_stride = columns};
  }
  void zero() const { std::fill_n(data, size(), 0.0F); }

  float* data;
  int64_t rows;
  int64_t columns;
};

HWY_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return sum_of_lanes(sum);
}

/// `to = factor * from`
HWY_INLINE void scale(float* to, float factor, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(hn::Mul(splat(factor), load(from + i)), to + i);
}

/// `to += factor * from`
HWY_INLINE void add_scaled(float* to, float factor, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(hn::MulAdd(splat(factor), load(from + i), load(to + i)), to + i);
}

HWY_NOINLINE inline void scale_rows(const Matrix& matrix, const float* factors) {
  for (int64_t row = 0; row < matrix.rows; ++row)
    scale(matrix[row], factors[row], matrix[row], matrix.columns);
}

/// Returns the transpose, which it writes to `to`.
HWY_NOINLINE inline Matrix transpose_into(float* to, const Matrix& from) {
  transpose({from.data, from.columns}, from.rows, from.columns, {to, from.rows});
  return {.data = to, .rows = from.columns, .columns = from.rows};
}

/// `out = a b` or `out += a b`
HWY_NOINLINE inline void product(const Matrix& out, const Factor& a, const Matrix& b, Write write) {
  multiply<float>({.out = out.data,
                   .a = a.data,
                   .a_row_stride = a.row_stride,
                   .a_depth_stride = a.column_stride,
                   .b = b.data,
                   .rows = out.rows,
                   .columns = out.columns,
                   .depth = b.rows,
                   .accumulate = write == Write::kAccumulate});
}

/// `out += lower b`. It skips the blocks of zeros above the diagonal.
inline void add_lower_product(const Matrix& out, const Matrix& lower, const Matrix& b) {
  for (int64_t row = 0; row < out.rows; row += kDenseBlock) {
    product(out.slice(row, kDenseBlock), lower.plain().from(row, 0), b.slice(0, row + kDenseBlock),
            Write::kAccumulate);
  }
}

/// `out += lower^T b`
inline void add_upper_product(const Matrix& out, const Matrix& lower, const Matrix& b) {
  for (int64_t row = 0; row < out.rows; row += kDenseBlock) {
    product(out.slice(row, kDenseBlock), lower.transposed().from(row, row),
            b.slice(row, b.rows - row), Write::kAccumulate);
  }
}

/// Does `x[i] += a[i][j] x[j]` for all j < i in one block of rows, in the order of the rows.
HWY_NOINLINE inline void substitute_in_block(const Rows<float>& x, int64_t columns,
                                             const Factor& a) {
  float factors[kDenseBlock][kDenseBlock];
  for (int64_t i = 1; i < kDenseBlock; ++i) {
    for (int64_t j = 0; j < i; ++j) factors[i][j] = *a.from(i, j).data;
  }
  for (int64_t column = 0; column < columns; column += kLanes) {
    Vec rows[kDenseBlock];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kDenseBlock; ++i) {
      rows[i] = load(x[i] + column);
#pragma GCC unroll 16
      for (int64_t j = 0; j < i; ++j) rows[i] = hn::MulAdd(splat(factors[i][j]), rows[j], rows[i]);
      store(rows[i], x[i] + column);
    }
  }
}

/// Replaces `x` by `(I - lower)^-1 x`, where `lower` is zero on and above its diagonal.
inline void solve_lower(const Matrix& x, const Matrix& lower) {
  for (int64_t row = 0; row < x.rows; row += kDenseBlock) {
    if (row > 0) {
      product(x.slice(row, kDenseBlock), lower.plain().from(row, 0), x.slice(0, row),
              Write::kAccumulate);
    }
    substitute_in_block({x[row], x.columns}, x.columns, lower.plain().from(row, row));
  }
}

/// Replaces `x` by `(I - lower^T)^-1 x`, which is the same work from the last row to the first.
inline void solve_upper(const Matrix& x, const Matrix& lower) {
  for (int64_t end = x.rows; end > 0; end -= kDenseBlock) {
    if (end < x.rows) {
      product(x.slice(end - kDenseBlock, kDenseBlock),
              lower.transposed().from(end - kDenseBlock, end), x.slice(end, x.rows - end),
              Write::kAccumulate);
    }
    substitute_in_block(
        {x[end - 1], -x.columns}, x.columns,
        {.data = lower[end - 1] + end - 1, .row_stride = -1, .column_stride = -lower.columns});
  }
}

}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE::dense
HWY_AFTER_NAMESPACE();

#endif
