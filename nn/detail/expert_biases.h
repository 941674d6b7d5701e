#pragma once

#include "kernels/grouped_matmul.h"
#include "nn/tape.h"

namespace meshtrain::nn {

/// The use of stacked biases, [experts, width], on one set of rows that are grouped by expert.
struct RowBiases {
  /// Returns each row plus its expert's bias.
  [[nodiscard]] at::Tensor added(const at::Tensor& rows, const Parameter& bias) const;
  /// Returns the bias of each row.
  [[nodiscard]] at::Tensor of_rows(const Parameter& bias) const;
  /// Adds each row of `grad` to its expert's gradient, times its factor if there are any.
  void queue_gradient(Tape& tape, Parameter& bias, const kernels::GatheredRows& grad,
                      const at::Tensor& factors = {}) const;

  at::Tensor experts;  ///< int64: each row's, among this rank's
  kernels::RowGroups groups;
};

}  // namespace meshtrain::nn
