#include "kernels/gpu/detail/selector.h"

namespace meshtrain::kernels::gpu {

bool pytorch_offers_flash(const Qkv& /*inputs*/) { return false; }
bool pytorch_offers_cudnn(const Qkv& /*inputs*/, bool /*causal*/) { return false; }

}  // namespace meshtrain::kernels::gpu
