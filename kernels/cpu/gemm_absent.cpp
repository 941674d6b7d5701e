#include "kernels/cpu/gemm.h"

namespace meshtrain::kernels::cpu {

bool library_gemm(const GemmShape& /*shape*/, void* /*out*/, void* /*a*/, void* /*b*/,
                  const AllocateScratch& /*allocate_scratch*/) {
  return false;
}

}  // namespace meshtrain::kernels::cpu
