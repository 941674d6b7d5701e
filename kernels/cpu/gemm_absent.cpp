#include "kernels/cpu/gemm.h"

namespace meshtrain::kernels::cpu {

bool library_gemm(const GemmShape& /*shape*/, void* /*out*/, void* /*a*/, void* /*b*/,
                  const std::function<void*(size_t)>& /*allocate_scratch*/) {
  return false;
}

}  // namespace meshtrain::kernels::cpu
