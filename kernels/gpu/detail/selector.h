#pragma once

#include "kernels/attention.h"

// Queries PyTorch's SDPA backend selection, which knows the limits of each GPU and cuDNN version,
// with gradients enabled. The inputs must be on a GPU.
namespace meshtrain::kernels::gpu {

bool pytorch_offers_flash(const Qkv& inputs);
bool pytorch_offers_cudnn(const Qkv& inputs, bool causal);

}  // namespace meshtrain::kernels::gpu
