#pragma once

#include <string>
#include <vector>

#include "parallel/comm/group.h"

namespace meshtrain::trainer {

/// Named numbers that all ranks exchange in one all-gather. Each rank adds the same names.
class Figures {
 public:
  /// A float64 scalar on the device.
  void add(const std::string& name, at::Tensor scalar);
  void add(const std::string& name, double value);

  /// The host waits for a GPU here, and in a dense model nowhere else in a step.
  void all_gather(const parallel::Group& group);

  // Over the ranks, after `all_gather`.

  [[nodiscard]] double sum(const std::string& name) const;
  [[nodiscard]] double max(const std::string& name) const;
  [[nodiscard]] std::vector<double> by_rank(const std::string& name) const;

 private:
  [[nodiscard]] int64_t row_of(const std::string& name) const;

  std::vector<std::string> device_names_;
  std::vector<at::Tensor> on_device_;
  std::vector<std::string> host_names_;
  std::vector<double> on_host_;
  at::Tensor all_;  ///< [figures, ranks] on the host, those from the device first
  at::Tensor sums_;
};

/// Copies a float64 vector to the host.
std::vector<double> to_vector(const at::Tensor& values);

}  // namespace meshtrain::trainer
