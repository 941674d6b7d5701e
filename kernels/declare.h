#pragma once

#include <ATen/core/Tensor.h>

/// Declares `name`, which picks by device, and its variants: the tuned `cpu::name` and `gpu::name`,
/// `reference::name` in plain ATen, and `shapes::name`, which only allocates, for tensors without
/// data. All compute in float32, whatever the dtype of their tensors.
#define MESHTRAIN_KERNEL(Result, name, ...) \
  namespace cpu {                           \
  Result name(__VA_ARGS__);                 \
  }                                         \
  namespace gpu {                           \
  Result name(__VA_ARGS__);                 \
  }                                         \
  namespace reference {                     \
  Result name(__VA_ARGS__);                 \
  }                                         \
  namespace shapes {                        \
  Result name(__VA_ARGS__);                 \
  }                                         \
  Result name(__VA_ARGS__)
