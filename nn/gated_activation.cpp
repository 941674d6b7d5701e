#include "nn/gated_activation.h"

#include "kernels/gated_activation.h"
#include "nn/autograd.h"

namespace meshtrain::nn {

at::Tensor gated_activation(const at::Tensor& gate, const at::Tensor& up, Activation activation) {
  return apply_leaf({gate, up}, [activation](const Tensors& inputs) {
    const kernels::GatedRows rows{.gate = inputs[0], .up = inputs[1]};
    const auto backward = [rows, activation](const Tensors& grads) {
      const kernels::GatedRows result =
          kernels::gated_gradients(grads[0].contiguous(), rows, activation);
      return Tensors{result.gate, result.up};
    };
    return LeafResult{.outputs = {kernels::gated_forward(rows, activation)},
                      .backward = backward,
                      .saved = inputs};
  })[0];
}

}  // namespace meshtrain::nn
