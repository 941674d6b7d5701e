// A thread takes a whole group, and gathers its rows into the cache just before it multiplies them.
// So the permuted tokens never exist in memory, and the threads meet once for all groups.

#include "kernels/grouped_matmul.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "device/threads.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/operands.h"

namespace meshtrain::kernels::cpu {
namespace {

/// Some consecutive rows of one group, and the rows of the GEMM that takes them.
struct Chunk {
  [[nodiscard]] at::Tensor of(const at::Tensor& matrix) const {
    return matrix.narrow(0, begin, rows);
  }

  int64_t group;
  int64_t begin;
  int64_t rows;
  int64_t padded_rows;
  bool is_first;
};

/// A library generates and keeps code for each shape, and the groups have new sizes at every step.
/// So it gets chunks of only 16 sizes, padded with zeros.
void for_each_chunk(const RowGroups& groups, int64_t group, at::ScalarType dtype,
                    c10::function_ref<void(const Chunk&)> use) {
  constexpr int64_t kLibraryStep = 32;
  const bool packs = has_packed_gemm(dtype == at::kBFloat16);
  const int64_t step = packs ? 1 : kLibraryStep;
  const int64_t most = packs ? 1024 : 16 * kLibraryStep;
  const int64_t size = groups.size_of(group);
  const int64_t each = size == 0 ? 0 : round_up(ceil_div(size, ceil_div(size, most)), step);
  for (int64_t done = 0; done < size; done += each) {
    const int64_t rows = std::min(each, size - done);
    use({.group = group,
         .begin = groups.begin_of(group) + done,
         .rows = rows,
         .padded_rows = std::max(round_up(rows, step), kFewestPackedRows),
         .is_first = done == 0});
  }
}

/// The largest go first, so that the threads end together. All threads work on each group that
/// would keep one of them busy for too long.
void for_each_group(const RowGroups& groups, c10::function_ref<void(int64_t)> use) {
  std::vector<int64_t> order(groups.count());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return groups.size_of(i); });
  auto next = order.begin();
  for (int64_t left = groups.rows();
       next != order.end() && 2 * groups.size_of(*next) * device::thread_count() > left; ++next) {
    left -= groups.size_of(*next);
    use(*next);
  }
  device::parallel_for(order.end() - next, 1, [&](int64_t i, int64_t) { use(next[i]); });
}

at::Tensor padded_operand(const GatheredRows& from, const Chunk& chunk) {
  if (!from.index.defined() && chunk.rows == chunk.padded_rows) return chunk.of(from.matrix);
  const int64_t width = from.matrix.size(1);
  at::Tensor padded = from.matrix.new_empty({chunk.padded_rows, width});
  const int64_t bytes = width * from.matrix.element_size();
  const Rows source(static_cast<const char*>(from.matrix.const_data_ptr()), bytes);
  const Rows target(static_cast<char*>(padded.data_ptr()), bytes);
  const int64_t* index = from.index.defined() ? from.index.const_data_ptr<int64_t>() : nullptr;
  device::parallel_for(chunk.padded_rows, rows_per_task(width), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = chunk.begin + i;
      if (i < chunk.rows) {
        std::copy_n(source[index == nullptr ? row : index[row]], bytes, target[i]);
      } else {
        std::fill_n(target[i], bytes, 0);
      }
    }
  });
  return padded;
}

void write_padded(const at::Tensor& out, const Chunk& chunk,
                  c10::function_ref<void(const at::Tensor&)> write) {
  if (chunk.rows == chunk.padded_rows) {
    write(chunk.of(out));
    return;
  }
  const at::Tensor padded = out.new_empty({chunk.padded_rows, out.size(1)});
  write(padded);
  chunk.of(out).copy_(padded.narrow(0, 0, chunk.rows));
}

void check_rows(const GatheredRows& rows, const RowGroups& groups) {
  const at::Tensor& listed = rows.index.defined() ? rows.index : rows.matrix;
  TORCH_CHECK(
      rows.matrix.is_contiguous() && listed.is_contiguous() && listed.size(0) == groups.rows(),
      "a grouped GEMM expected ", groups.rows(), " contiguous rows");
}

}  // namespace

std::vector<at::Tensor> grouped_matmul(const GatheredRows& rows,
                                       const std::vector<at::Tensor>& stacks,
                                       const RowGroups& groups) {
  check_rows(rows, groups);
  std::vector<at::Tensor> results = shapes::grouped_matmul(rows, stacks, groups);
  for_each_group(groups, [&](int64_t group) {
    for_each_chunk(groups, group, rows.matrix.scalar_type(), [&](const Chunk& chunk) {
      const at::Tensor input = padded_operand(rows, chunk);
      for (size_t i = 0; i < stacks.size(); ++i) {
        write_padded(results[i], chunk, [&](const at::Tensor& out) {
          cpu::matmul(out, input, stacks[i][group], Write::kOverwrite);
        });
      }
    });
  });
  return results;
}

at::Tensor grouped_matmul_sum(const std::vector<at::Tensor>& inputs,
                              const std::vector<at::Tensor>& stacks, const RowGroups& groups) {
  for (const at::Tensor& input : inputs) check_rows({input}, groups);
  at::Tensor sum = shapes::grouped_matmul_sum(inputs, stacks, groups);
  for_each_group(groups, [&](int64_t group) {
    for_each_chunk(groups, group, sum.scalar_type(), [&](const Chunk& chunk) {
      write_padded(sum, chunk, [&](const at::Tensor& out) {
        for (size_t i = 0; i < inputs.size(); ++i) {
          cpu::matmul(out, padded_operand({inputs[i]}, chunk), stacks.at(i)[group],
                      i == 0 ? Write::kOverwrite : Write::kAccumulate);
        }
      });
    });
  });
  return sum;
}

void grouped_weight_gradients(const std::vector<StackGradient>& targets, const GatheredRows& x,
                              const RowGroups& groups) {
  check_rows(x, groups);
  for (const StackGradient& target : targets) check_rows(target.grad, groups);
  for_each_group(groups, [&](int64_t group) {
    for (const StackGradient& target : targets) {
      if (groups.size_of(group) == 0 && target.write == Write::kOverwrite)
        target.out[group].zero_();
    }
    for_each_chunk(groups, group, x.matrix.scalar_type(), [&](const Chunk& chunk) {
      const at::Tensor input = padded_operand(x, chunk);
      for (const auto& [out, write, grad] : targets) {
        cpu::matmul(out[group], padded_operand(grad, chunk).t(), input,
                    chunk.is_first ? write : Write::kAccumulate);
      }
    });
  });
}

}  // namespace meshtrain::kernels::cpu
