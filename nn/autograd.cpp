#include "nn/autograd.h"

#include <ATen/ops/empty.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::nn {
namespace {

struct PendingBackward : torch::CustomClassHolder {
  LeafResult leaf;
  std::vector<int64_t> saved_versions;
  size_t input_count = 0;
};

struct LeafNode : torch::autograd::Function<LeafNode> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         LeafResult* leaf) {
    // Autograd gets aliases of the outputs. If it got those that `backward` holds, the two would
    // keep each other alive.
    Tensors aliases;
    for (const at::Tensor& output : std::exchange(leaf->outputs, {})) {
      aliases.push_back(output.tensor_data());
    }
    auto pending = c10::make_intrusive<PendingBackward>();
    for (const at::Tensor& saved : leaf->saved) pending->saved_versions.push_back(saved._version());
    pending->leaf = std::move(*leaf);
    pending->input_count = inputs.size();
    context->saved_data["backward"] = c10::IValue::make_capsule(std::move(pending));
    return aliases;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto capsule = context->saved_data.at("backward").toCapsule();
    auto& pending = dynamic_cast<PendingBackward&>(*capsule);
    const LeafResult leaf = std::move(pending.leaf);  // so that its tensors are freed on return
    for (size_t i = 0; i < leaf.saved.size(); ++i) {
      if (leaf.saved[i]._version() != pending.saved_versions[i]) {
        throw Error("the model changed a tensor in place that a leaf needs for its backward");
      }
    }
    Tensors result = leaf.backward(gradients);
    result.resize(pending.input_count + 1);  // one for each argument of `forward`
    return result;
  }
};

}  // namespace

Tensors apply_leaf(const Tensors& inputs, c10::function_ref<LeafResult(const Tensors&)> forward) {
  if (!c10::GradMode::is_enabled()) return forward(inputs).outputs;
  Tensors plain;
  for (const at::Tensor& input : inputs) plain.push_back(input.tensor_data());
  LeafResult leaf = forward(plain);
  Tensors connected = inputs;
  // Autograd does not know of the weights, and would skip a leaf whose inputs need no gradient.
  if (std::ranges::none_of(inputs, [](const at::Tensor& input) { return input.requires_grad(); })) {
    connected.push_back(at::empty({0}).requires_grad_());
  }
  return LeafNode::apply(at::TensorList(connected), &leaf);
}

void backpropagate(const Tensors& roots, const Tensors& gradients) {
  // For a GPU autograd would take another thread, and leaves rely on this one's stream and state.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&state, was = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(was);
  });
  state.set_multithreading_enabled(false);
  torch::autograd::backward(roots, gradients);
}

}  // namespace meshtrain::nn
