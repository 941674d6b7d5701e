#pragma once

#include <c10/core/ScalarType.h>

namespace meshtrain::device {

/// Measures one core's peak FLOP/s on register-only multiply-adds of `dtype`. It takes about 20 ms
/// and keeps the fastest of many short windows, so other load on the core barely affects it.
double measure_core_peak_flops(c10::ScalarType dtype);

}  // namespace meshtrain::device
