#include "kernels/fixed_point.h"

#include <ATen/ops/stack.h>

#include <cmath>

namespace meshtrain::kernels::reference {
namespace {

/// Returns the float32 terms as int64, with a last dimension of limbs.
at::Tensor to_fixed_point(const at::Tensor& terms, FixedPoint& format) {
  if (terms.numel() > 0) format.note_term(terms.abs().max().item<float>());
  std::vector<at::Tensor> limbs;
  at::Tensor rest = terms.to(at::kDouble).div(format.unit());
  for (int limb = 0; limb < format.limbs; ++limb) {
    limbs.push_back(rest.round());
    rest = rest.sub(limbs.back()).mul(std::ldexp(1.0, format.term_bits));
  }
  return at::stack(limbs, -1).to(at::kLong);
}

}  // namespace

void add_products(const at::Tensor& sum, FixedPoint& format, const at::Tensor& a,
                  const at::Tensor& b, std::span<const int64_t> runs, Write write) {
  if (write == Write::kOverwrite) sum.zero_();
  int64_t begin = 0;
  for (const int64_t length : runs) {
    const auto run_of = [&](const at::Tensor& x) {
      return x.narrow(0, begin, length).to(at::kFloat);
    };
    sum.add_(to_fixed_point(run_of(a).t().mm(run_of(b)), format));
    begin += length;
  }
}

void add_rows(const at::Tensor& sum, FixedPoint& format, const RowTerms& terms) {
  at::Tensor rows = terms.values.to(at::kFloat);
  if (terms.factors.defined())
    rows = rows.mul(terms.row_scales.unsqueeze(1)).mul(terms.factors.to(at::kFloat));
  const at::Tensor to =
      terms.destinations.defined() ? terms.destinations : sum.new_zeros({terms.values.size(0)});
  const at::Tensor kept = to.ge(0).nonzero().flatten();
  sum.index_add_(0, to.index_select(0, kept), to_fixed_point(rows.index_select(0, kept), format));
}

}  // namespace meshtrain::kernels::reference
