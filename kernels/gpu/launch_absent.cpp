#include "diagnostics/error.h"
#include "kernels/gpu/launch.h"

namespace meshtrain::kernels::gpu {

void launch_on_gpu(const Kernel& /*kernel*/, int64_t /*blocks*/, void* /*stream*/) {
  throw Error("this build has no CUDA");
}

bool multiply_on_gpu(const BlasProduct& /*product*/, const void* /*a*/, const void* /*b*/,
                     void* /*c*/, float /*beta*/, void* /*workspace*/, void* /*stream*/) {
  return false;
}

}  // namespace meshtrain::kernels::gpu
