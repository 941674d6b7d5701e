#pragma once

#include <ATen/core/Tensor.h>

namespace meshtrain::device {

/// Copies a host tensor to `device` asynchronously, through pinned memory. For the CPU, returns the
/// tensor itself.
inline at::Tensor upload(const at::Tensor& values, c10::Device device) {
  if (!device.is_cuda()) return values.to(device);
  // The pinned-memory allocator does not reuse a freed block until the copy from it has finished.
  const at::Tensor pinned = values.new_empty(values.sizes(), values.options().pinned_memory(true));
  return pinned.copy_(values).to(device, values.scalar_type(), /*non_blocking=*/true);
}

/// Returns a zeroed host tensor shaped like `like`, in pinned memory if `like` is on a GPU.
inline at::Tensor host_buffer_for(const at::Tensor& like) {
  return like.new_empty(like.sizes(), like.options().device(at::kCPU).pinned_memory(like.is_cuda()))
      .zero_();
}

}  // namespace meshtrain::device
