#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <string>

#include "job/compute_keys.h"
#include "job/layout.h"

namespace meshtrain::planner {

/// What the planner assumes of one rank's hardware. Rates are per second. All but
/// `peak_flops` are what a run reaches, which is less than the data sheet has.
struct Machine {
  /// `device` is as `plan --device` takes it. Only "cpu" and "auto" look at this machine.
  static Machine named(const std::string& device, const job::ComputeKeys& compute, int world_size,
                       int gpus_per_machine);

  [[nodiscard]] job::DeviceKind device() const {
    return is_gpu ? job::DeviceKind::kCuda : job::DeviceKind::kCpu;
  }

  std::string name;
  bool is_gpu = false;
  c10::ScalarType dtype = c10::kFloat;
  int ranks_per_machine = 1;
  double memory_bytes = 0;
  double runtime_bytes = 0;  ///< The memory that is taken before the first tensor.
  double peak_flops = 0;
  double product_flops = 0;
  double attention_flops = 0;
  double memory_rate = 0;
  double link_rate = 0;     ///< within a machine
  double network_rate = 0;  ///< between machines, for each rank
  double hop_seconds = 0;
  double bytes_per_group = 0;  ///< the buffers of one NCCL communicator
  bool is_calibrated = false;
  double pass_seconds = 0;  ///< The host's time to start a unit's forward and backward kernels.
  /// How fast whole runs were, over what the rates above give. It is unset if none was timed.
  std::optional<double> speed;
  std::map<job::Layout, double> speed_by_layout;  ///< It overrules `speed` for the timed layouts.
};

}  // namespace meshtrain::planner
