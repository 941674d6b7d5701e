#include "kernels/copies.h"

namespace meshtrain::kernels {

void reference::copy_matrices(const std::vector<MatrixCopy>& copies) {
  for (const auto& [to, from] : copies) from.defined() ? to.copy_(from) : to.zero_();
}

// On the CPU, ATen's copies are as fast as the memory.
void cpu::copy_matrices(const std::vector<MatrixCopy>& copies) { reference::copy_matrices(copies); }

}  // namespace meshtrain::kernels
