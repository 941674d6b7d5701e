#pragma once

#include "kernels/grouped_matmul.h"

namespace meshtrain::kernels {

/// The grouped GEMMs as one plain GEMM for each group.
struct GroupByGroup {
  [[nodiscard]] std::vector<at::Tensor> matmul(const GatheredRows& rows,
                                               const std::vector<at::Tensor>& stacks,
                                               const RowGroups& groups) const;
  [[nodiscard]] at::Tensor matmul_sum(const std::vector<at::Tensor>& inputs,
                                      const std::vector<at::Tensor>& stacks,
                                      const RowGroups& groups) const;
  void weight_gradients(const std::vector<StackGradient>& targets, const GatheredRows& x,
                        const RowGroups& groups) const;

  void (*gemm)(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, Write write);
};

}  // namespace meshtrain::kernels
