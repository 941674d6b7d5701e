#pragma once

#include "io/file.h"
#include "trainer/planning/machine.h"

namespace meshtrain::trainer {

/// The rates that `meshtrain check` has measured: medians over the ranks, per second. 0 is unknown.
struct Calibration {
  /// From the output of `check --json`.
  static Calibration read(const io::Path& file);
  /// As the object `measured` of that output.
  [[nodiscard]] std::string to_json() const;

  /// Puts them in place of the machine's assumed rates. Attention keeps its ratio to the GEMMs.
  void apply_to(Machine& machine) const;

  std::string device;  ///< "cpu", or the GPU's name
  std::string dtype;
  double gemm_flops = 0;
  double link_bytes = 0;
  double network_bytes = 0;
};

}  // namespace meshtrain::trainer
