#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <vector>

// All that we use of autograd, whose headers are slow to compile.
namespace meshtrain::nn {

using Tensors = std::vector<at::Tensor>;

/// What a leaf's forward returns. A leaf is an operation with a hand-written backward.
struct LeafResult {
  Tensors outputs;
  /// Maps the outputs' gradients to the inputs'. It runs once, and must not write to its argument.
  std::function<Tensors(const Tensors&)> backward;
  /// The inputs and outputs that `backward` reads. Changing one in place meanwhile is an error.
  Tensors saved;
};

/// Runs `forward` on the inputs, unseen by autograd, and connects its hand-written backward.
Tensors apply_leaf(const Tensors& inputs, c10::function_ref<LeafResult(const Tensors&)> forward);

void backpropagate(const Tensors& roots, const Tensors& gradients);

}  // namespace meshtrain::nn
