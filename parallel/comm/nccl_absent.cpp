#include "diagnostics/error.h"
#include "parallel/comm/backends.h"

namespace meshtrain::parallel {

std::unique_ptr<Transport> make_nccl_transport(const Membership& /*membership*/,
                                               c10::Device /*device*/) {
  throw Error("this build has no CUDA");
}

}  // namespace meshtrain::parallel
