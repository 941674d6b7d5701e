#include "kernels/fixed_point.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "tests/kernels/kernel_test.h"

namespace meshtrain::test {
namespace {

using kernels::FixedPoint;

class FixedPointKernels : public KernelTest {
 protected:
  static at::Tensor rounded(const at::Tensor& sum, const FixedPoint& format) {
    at::Tensor out = at::empty({sum.size(0), sum.size(1)});
    kernels::round_sum(out, sum, format);
    return out;
  }
};

TEST_P(FixedPointKernels, ProductsMatchTheReferenceAndIgnoreHowTheyAreSplit) {
  for (int i = 0; i < 12; ++i) {
    const int64_t rows = random.pick<int>({1, 5, 6, 43});
    const int64_t columns = random.pick<int>({1, 7, 64, 301});
    const int64_t seq_len = random.pick<int>({1, 33, 512, 1031});
    const std::vector<int64_t> one = kernels::token_runs(1, seq_len);
    const std::vector<int64_t> all = kernels::token_runs(3, seq_len);
    const at::Tensor a = strided({3 * seq_len, rows});
    const at::Tensor b = strided({3 * seq_len, columns});
    const FixedPoint fresh = FixedPoint::for_terms(std::ssize(all), 8, 1 + (i % 2));
    std::array formats{fresh, fresh, fresh};
    const at::Tensor sums = at::full({3, rows, columns, fresh.limbs}, 77, at::kLong);
    kernels::reference::add_products(sums[0], formats[0], a, b, all, kernels::Write::kOverwrite);
    kernels::add_products(sums[1], formats[1], a, b, all, kernels::Write::kOverwrite);
    EXPECT_TRUE(close(rounded(sums[1], formats[1]), rounded(sums[0], formats[0]), 5e-6));
    EXPECT_NEAR(formats[1].largest_term / formats[0].largest_term, 1, 1e-4);

    sums[2].zero_();
    for (const int64_t sample : {2, 0, 1}) {
      for (int64_t row = 0; row < rows; row += 4) {
        kernels::add_products(sums[2].slice(0, row, row + 4), formats[2],
                              a.narrow(0, sample * seq_len, seq_len).slice(1, row, row + 4),
                              b.narrow(0, sample * seq_len, seq_len), one,
                              kernels::Write::kAccumulate);
      }
    }
    EXPECT_TRUE(sums[2].equal(sums[1]));
    EXPECT_EQ(formats[2].largest_term, formats[1].largest_term);
  }
}

TEST_P(FixedPointKernels, RowsHaveTheBitsOfTheReference) {
  for (int i = 0; i < 12; ++i) {
    const int64_t width = random.pick<int>({1, 7, 64, 301});
    kernels::RowTerms terms{.values = strided({5, width})};
    if (i % 3 == 1) terms.destinations = at::tensor({2, -1, 0, 2, 2}, at::kLong);
    if (i % 3 == 2) terms = {terms.values, strided({5, width}), normal({5})};
    FixedPoint ours = FixedPoint::for_terms(int64_t{1} << 40, 6, 1 + (i % 2));
    FixedPoint plain = ours;
    const at::Tensor sums = at::full({2, 3, width, ours.limbs}, 77, at::kLong);
    kernels::add_rows(sums[0], ours, terms);
    kernels::reference::add_rows(sums[1], plain, terms);
    EXPECT_TRUE(sums[0].equal(sums[1]));
    EXPECT_EQ(ours.largest_term, plain.largest_term);
  }
}

TEST_P(FixedPointKernels, TheMostTermsOfTheLargestSizeFitAndAnyLargerIsCaught) {
  constexpr int64_t kTerms = 1 << 14;
  for (const float last : {-255.0F, -256.0F, 1e30F, INFINITY, NAN}) {
    FixedPoint format = FixedPoint::for_terms(kTerms, 8, 1);
    const at::Tensor values = at::full({kTerms, 3}, -255, dtype());
    values[7][2] = last;
    const at::Tensor sum = at::zeros({1, 3, 1}, at::kLong);
    kernels::add_rows(sum, format, {.values = values});
    EXPECT_EQ(format.has_overflowed(), last != -255) << last;
    EXPECT_TRUE(
        (last == -255 ? rounded(sum, format).eq(-255 * kTerms) : rounded(sum, format).isnan())
            .all()
            .item<bool>());
  }
}

INSTANTIATE_TEST_SUITE_P(On, FixedPointKernels,
                         testing::Combine(testing::Values(Target::kPortable, Target::kAvx2,
                                                          Target::kAvx512, Target::kAvx512Bfloat16),
                                          testing::Values(at::kFloat, at::kBFloat16)),
                         KernelTest::name);

TEST(BinnedSquares, AreAccurateAtAnyScaleAndIgnoreTheSharding) {
  Random random(3);
  for (const double scale : {1e-30, 1.0, 1e30}) {
    const at::Tensor values = random.normal({200'003}).mul(scale);
    values.slice(0, 5, 900).zero_();
    const at::Tensor bins = kernels::binned_squares({values});
    EXPECT_NEAR(
        kernels::total_of_squares(bins) / values.to(at::kDouble).square().sum().item<double>(), 1,
        1e-8);
    EXPECT_TRUE(bins.equal(kernels::binned_squares({values.slice(0, 77)})
                               .add(kernels::binned_squares({values.slice(0, 0, 77)}))));
    values[9] = INFINITY;
    EXPECT_FALSE(std::isfinite(kernels::total_of_squares(kernels::binned_squares({values}))));
  }
  EXPECT_EQ(kernels::total_of_squares(kernels::binned_squares({at::zeros({9})})), 0);
}

}  // namespace
}  // namespace meshtrain::test
