#pragma once

#include <ATen/core/Tensor.h>

namespace meshtrain::device {

/// A host tensor on `device`, without making the host wait. On the CPU it is the tensor itself.
inline at::Tensor upload(const at::Tensor& values, c10::Device device) {
  if (!device.is_cuda()) return values.to(device);
  // The allocator of pinned memory keeps a freed block until the copy from it has run.
  const at::Tensor pinned = values.new_empty(values.sizes(), values.options().pinned_memory(true));
  return pinned.copy_(values).to(device, values.scalar_type(), /*non_blocking=*/true);
}

/// Host memory for copies of `like`, pinned if that is on a GPU.
inline at::Tensor host_buffer_for(const at::Tensor& like) {
  return like.new_empty(like.sizes(), like.options().device(at::kCPU).pinned_memory(like.is_cuda()))
      .zero_();
}

}  // namespace meshtrain::device
