#include "kernels/matmul.h"

namespace meshtrain::kernels::reference {

void matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, Write write) {
  const auto dtype = out.scalar_type();
  out.addmm_(a.to(dtype), b.to(dtype), write == Write::kAccumulate ? 1 : 0);
}

}  // namespace meshtrain::kernels::reference
