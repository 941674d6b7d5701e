#include "kernels/cpu/gemm.h"

namespace meshtrain::kernels::cpu {

bool library_gemm(const GemmShape& /*shape*/, void* /*out*/, void* /*a*/, void* /*b*/,
                  const AllocateScratch& /*allocate_scratch*/) {
  return false;
}

std::string gemm_library() { return ""; }

}  // namespace meshtrain::kernels::cpu
