#include "kernels/detail/group_by_group.h"

namespace meshtrain::kernels {
namespace {

at::Tensor rows_of_group(const at::Tensor& matrix, const RowGroups& groups, int64_t group) {
  return matrix.narrow(0, groups.begin_of(group), groups.size_of(group));
}

}  // namespace

std::vector<at::Tensor> GroupByGroup::matmul(const GatheredRows& rows,
                                             const std::vector<at::Tensor>& stacks,
                                             const RowGroups& groups) const {
  const at::Tensor input = rows.gathered();
  std::vector<at::Tensor> results;
  results.reserve(stacks.size());
  for (const at::Tensor& stack : stacks) results.push_back(matmul_sum({input}, {stack}, groups));
  return results;
}

at::Tensor GroupByGroup::matmul_sum(const std::vector<at::Tensor>& inputs,
                                    const std::vector<at::Tensor>& stacks,
                                    const RowGroups& groups) const {
  at::Tensor sum = shapes::grouped_matmul_sum(inputs, stacks, groups);
  for (int64_t group = 0; group < groups.count(); ++group) {
    for (size_t i = 0; i < inputs.size() && groups.size_of(group) > 0; ++i) {
      gemm(rows_of_group(sum, groups, group), rows_of_group(inputs[i], groups, group),
           stacks.at(i)[group], i == 0 ? Write::kOverwrite : Write::kAccumulate);
    }
  }
  return sum;
}

void GroupByGroup::weight_gradients(const std::vector<StackGradient>& targets,
                                    const GatheredRows& x, const RowGroups& groups) const {
  const at::Tensor input = x.gathered();
  for (const auto& [out, write, grad] : targets) {
    const at::Tensor grads = grad.gathered();
    for (int64_t group = 0; group < groups.count(); ++group) {
      if (groups.size_of(group) > 0) {
        gemm(out[group], rows_of_group(grads, groups, group).t(),
             rows_of_group(input, groups, group), write);
      } else if (write == Write::kOverwrite) {
        out[group].zero_();
      }
    }
  }
}

std::vector<at::Tensor> reference::grouped_matmul(const GatheredRows& rows,
                                                  const std::vector<at::Tensor>& stacks,
                                                  const RowGroups& groups) {
  return GroupByGroup{reference::matmul}.matmul(rows, stacks, groups);
}

at::Tensor reference::grouped_matmul_sum(const std::vector<at::Tensor>& inputs,
                                         const std::vector<at::Tensor>& stacks,
                                         const RowGroups& groups) {
  return GroupByGroup{reference::matmul}.matmul_sum(inputs, stacks, groups);
}

void reference::grouped_weight_gradients(const std::vector<StackGradient>& targets,
                                         const GatheredRows& x, const RowGroups& groups) {
  GroupByGroup{reference::matmul}.weight_gradients(targets, x, groups);
}

}  // namespace meshtrain::kernels
