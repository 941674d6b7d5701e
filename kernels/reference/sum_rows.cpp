#include "kernels/sum_rows.h"

#include <ATen/ops/cat.h>

namespace meshtrain::kernels::reference {

at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& base) {
  const at::Tensor zero_then_rows = at::cat({rows.new_zeros({1, rows.size(1)}), rows});
  const at::Tensor sum = rows.new_zeros({slots.size(0), rows.size(1)}, at::kFloat);
  if (base.defined()) sum.copy_(base);
  for (const at::Tensor& column : slots.unbind(1))
    sum.add_(zero_then_rows.index_select(0, column.clamp_min(-1).add(1)));
  return sum.to(rows.scalar_type());
}

}  // namespace meshtrain::kernels::reference
