#include <ATen/native/transformers/cuda/sdp_utils.h>

#include "kernels/gpu/detail/selector.h"

namespace meshtrain::kernels::gpu {
namespace {

using Rule = bool (*)(const sdp::sdp_params&, bool);

bool ask(Rule rule, const Qkv& inputs, bool causal) {
  const c10::AutoGradMode for_training(true);
  const auto by_head = [](const at::Tensor& tokens) {
    return tokens.transpose(1, 2).tensor_data().requires_grad_();
  };
  return rule({.query = by_head(inputs.q),
               .key = by_head(inputs.k),
               .value = by_head(inputs.v),
               .dropout = 0,
               .is_causal = causal,
               .enable_gqa = true},
              /*debug=*/false);
}

}  // namespace

// Asks as non-causal: PyTorch refuses causal with unequal lengths only because its mask is top-left
// aligned. Ours is bottom-right aligned, like the kernel's.
bool pytorch_offers_flash(const Qkv& inputs) {
  return ask(sdp::can_use_flash_attention, inputs, /*causal=*/false);
}

bool pytorch_offers_cudnn(const Qkv& inputs, bool causal) {
  return ask(sdp::can_use_cudnn_attention, inputs, causal);
}

}  // namespace meshtrain::kernels::gpu
