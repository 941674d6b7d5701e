#pragma once

#include <ATen/core/Tensor.h>

/// Declares an operation three times: `name`, which picks by device, the tuned `cpu::name`, and
/// `reference::name` in plain ATen. All compute in float32, whatever the dtype of their tensors.
#define MESHTRAIN_KERNEL(Result, name, ...) \
  namespace cpu {                           \
  Result name(__VA_ARGS__);                 \
  }                                         \
  namespace reference {                     \
  Result name(__VA_ARGS__);                 \
  }                                         \
  Result name(__VA_ARGS__)
