#pragma once

#include <c10/core/TensorOptions.h>

#include "diagnostics/log.h"
#include "job/step_spec.h"
#include "kernels/self_check.h"
#include "parallel/comm/group.h"

namespace meshtrain::trainer {

/// Returns the CPU, or the local rank's GPU, which becomes the current one. `keys.device` is
/// resolved.
c10::Device take_device(const job::ComputeKeys& keys, int local_rank);

/// Returns the dtype that this machine would compute in, on that kind of device.
c10::ScalarType planned_dtype(const job::ComputeKeys& keys, bool is_gpu);

/// What a rank computes with, and how fast it could.
struct Hardware {
  c10::TensorOptions compute;
  double peak_flops;  ///< This rank's share of the device.
  std::string name;
  std::string source_of_peak = "measured";
  /// The kernels that failed their check at start-up, in the compute dtype.
  std::vector<kernels::KernelFault> kernel_faults;
};

/// Takes this rank's share of the cores, has memory reused, agrees on a dtype with the other ranks,
/// and checks a GPU's kernels.
Hardware set_up_hardware(const job::StepSpec& spec, c10::Device device, int ranks_on_this_machine,
                         const parallel::Group& world_group, const Log& log);

}  // namespace meshtrain::trainer
