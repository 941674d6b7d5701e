#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "device/threads.h"
#include "kernels/dispatch.h"
#include "kernels/gpu/detail/group_terms.h"
#include "kernels/grouped_matmul.h"
#include "kernels/sum_rows.h"
#include "tests/kernels/kernel_test.h"

namespace meshtrain::test {
namespace {

class ExpertKernels : public KernelTest {
 protected:
  at::Tensor indices(at::IntArrayRef shape, int lowest, int highest) {
    const at::Tensor values = at::empty(shape, at::kLong);
    std::generate_n(values.data_ptr<int64_t>(), values.numel(),
                    [&] { return random.between(lowest, highest); });
    return placed(values);
  }

  /// Against float64, with each row's own matrix picked from the stack.
  void expect_grouped_gemms(const std::vector<int64_t>& sizes, int64_t dim, int64_t hidden) {
    std::vector<int64_t> ends;
    std::partial_sum(sizes.begin(), sizes.end(), std::back_inserter(ends));
    const kernels::RowGroups groups =
        random.coin() ? kernels::RowGroups(ends)
                      : kernels::RowGroups(placed(at::tensor(sizes)), ends.back());
    const kernels::GatheredRows x{normal({50, dim}, dtype()), indices({groups.rows()}, 0, 49)};
    const at::Tensor stacks = normal({2, groups.count(), hidden, dim}, dtype());
    const at::Tensor grads = normal({2, groups.rows(), hidden}, dtype());
    const at::Tensor before = normal({groups.count(), hidden, dim});
    const at::Tensor overwritten = before.mul(NAN);
    const at::Tensor added = before.clone();
    const auto forward = kernels::grouped_matmul(x, {stacks[0].mT(), stacks[1].mT()}, groups);
    const at::Tensor backward =
        kernels::grouped_matmul_sum(grads.unbind(), stacks.unbind(), groups);
    kernels::grouped_weight_gradients({{overwritten, kernels::Write::kOverwrite, {grads[0]}},
                                       {added, kernels::Write::kAccumulate, {grads[1]}}},
                                      x, groups);
    for (int64_t group = 0; group < groups.count(); ++group) {
      if (sizes[group] == 0) {
        EXPECT_FALSE(overwritten[group].any().item<bool>());
        EXPECT_TRUE(identical(added[group], before[group]));
        continue;
      }
      const auto own = [&](const at::Tensor& rows) {
        return rows.narrow(-2, groups.begin_of(group), sizes[group]).to(at::kDouble);
      };
      const at::Tensor weights = stacks.select(1, group).to(at::kDouble);
      const at::Tensor terms = own(grads).mT().matmul(own(x.gathered()));
      for (const int i : {0, 1})
        EXPECT_TRUE(close(own(forward[i]), own(x.gathered()).mm(weights[i].t()), tolerance()));
      EXPECT_TRUE(close(own(backward), own(grads).bmm(weights).sum(0), tolerance()));
      EXPECT_TRUE(close(overwritten[group], terms[0], tolerance()));
      EXPECT_TRUE(close(added[group], terms[1].add(before[group]), tolerance()));
    }
  }
};

TEST_P(ExpertKernels, GroupedGemmsOnGroupsOfAnySize) {
  const int threads = device::thread_count();
  device::set_thread_count(3);
  for (const auto& [dim, hidden] : {std::pair{32, 40}, {7, 29}}) {
    expect_grouped_gemms({0, 0}, dim, hidden);
    expect_grouped_gemms({1}, dim, hidden);
    expect_grouped_gemms({0, 1100, 3, 0}, dim, hidden);
    // So many that each thread takes whole ones.
    expect_grouped_gemms({31, 32, 33, 23, 24, 25, 0, 1, 40, 17, 9, 30, 36, 28, 2, 0}, dim, hidden);
  }
  device::set_thread_count(threads);
}

TEST_P(ExpertKernels, TheTermOfAnEmptyGroupIsNeverRead) {
  if (target() < Target::kGpuCodeOnHost) GTEST_SKIP() << "the CPU's GEMM adds its terms itself";
  const at::Tensor ends = placed(at::tensor({0, 5, 5, 6}, at::kInt));
  const at::Tensor expected = normal({4, 3, 6007}, dtype());
  const at::Tensor terms = expected.clone();
  terms.slice(0, 0, 4, 2).fill_(NAN);
  expected.slice(0, 0, 4, 2).zero_();
  const at::Tensor sums = terms.to(at::kFloat).mul(NAN);
  kernels::gpu::add_group_terms(sums, terms, ends, kernels::Write::kOverwrite);
  kernels::gpu::add_group_terms(sums, terms, ends, kernels::Write::kAccumulate);
  EXPECT_TRUE(close(sums, expected.mul(2), 0));
}

TEST_P(ExpertKernels, RowSumsHaveTheBitsOfTheReference) {
  for (const auto& [rows, width] : {std::pair{0, 5}, {3, 7}, {700, 97}, {2, 5003}}) {
    const at::Tensor values = strided({rows, width});
    const at::Tensor slots = indices({41, 3}, -1, rows - 1);
    for (const at::Tensor& base : {at::Tensor(), strided({41, width})}) {
      EXPECT_TRUE(identical(kernels::sum_rows(values, slots, base),
                            kernels::reference::sum_rows(values, slots, base)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, ExpertKernels, KernelTest::cases(), KernelTest::name);

}  // namespace
}  // namespace meshtrain::test
