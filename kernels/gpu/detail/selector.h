#pragma once

#include "kernels/attention.h"

// PyTorch's own rules for its attention kernels, which know the faults of each GPU and each version
// of cuDNN. They are asked as for training. The inputs are on a GPU.
namespace meshtrain::kernels::gpu {

bool pytorch_offers_flash(const Qkv& inputs);
bool pytorch_offers_cudnn(const Qkv& inputs, bool causal);

}  // namespace meshtrain::kernels::gpu
