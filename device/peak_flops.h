#pragma once

#include <c10/core/ScalarType.h>

namespace meshtrain::device {

/// The FLOP/s of one core on multiply-adds of `dtype` that touch no memory. It takes about 20 ms,
/// and uses the fastest of many short windows, so other processes on the core barely lower it.
double measure_core_peak_flops(c10::ScalarType dtype);

}  // namespace meshtrain::device
