// Picks each operation's implementation. The references serve any device without a tuned one.

#include "kernels/adamw.h"
#include "kernels/attention.h"
#include "kernels/cross_entropy.h"
#include "kernels/matmul.h"
#include "kernels/random.h"
#include "kernels/rms_norm.h"
#include "kernels/rope.h"
#include "kernels/swiglu.h"

#define MESHTRAIN_FOR_DEVICE_OF(tensor, name) ((tensor).is_cpu() ? cpu::name : reference::name)

namespace meshtrain::kernels {

void matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, Write write) {
  MESHTRAIN_FOR_DEVICE_OF(out, matmul)(out, a, b, write);
}

RmsNormOutput rms_norm_forward(const at::Tensor& x, const at::Tensor& branch,
                               const at::Tensor& weight, double eps) {
  return MESHTRAIN_FOR_DEVICE_OF(x, rms_norm_forward)(x, branch, weight, eps);
}

RmsNormGradients rms_norm_backward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                   const at::Tensor& sum, const at::Tensor& inverse_rms,
                                   const at::Tensor& weight) {
  return MESHTRAIN_FOR_DEVICE_OF(sum, rms_norm_backward)(grad_normed, grad_sum, sum, inverse_rms,
                                                         weight);
}

void rope(const at::Tensor& out, const at::Tensor& x, const at::Tensor& angles, Rotation rotation) {
  MESHTRAIN_FOR_DEVICE_OF(x, rope)(out, x, angles, rotation);
}

at::Tensor swiglu_forward(const at::Tensor& gate, const at::Tensor& up) {
  return MESHTRAIN_FOR_DEVICE_OF(gate, swiglu_forward)(gate, up);
}

at::Tensor swiglu_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& up) {
  return MESHTRAIN_FOR_DEVICE_OF(gate, swiglu_backward)(grad, gate, up);
}

AttentionOutput attention_forward(const Qkv& inputs, const AttentionMask& mask, HeadGroups groups) {
  return MESHTRAIN_FOR_DEVICE_OF(inputs.q, attention_forward)(inputs, mask, groups);
}

void attention_backward(const Qkv& gradients, const at::Tensor& grad_out, const Qkv& inputs,
                        const AttentionOutput& output, const AttentionMask& mask,
                        HeadGroups groups) {
  MESHTRAIN_FOR_DEVICE_OF(inputs.q, attention_backward)
  (gradients, grad_out, inputs, output, mask, groups);
}

at::Tensor cross_entropy_statistics(const at::Tensor& logits, const at::Tensor& targets,
                                    int64_t first_id) {
  return MESHTRAIN_FOR_DEVICE_OF(logits, cross_entropy_statistics)(logits, targets, first_id);
}

void cross_entropy_gradient(const at::Tensor& logits, const at::Tensor& targets, int64_t first_id,
                            const at::Tensor& log_sum_exp) {
  MESHTRAIN_FOR_DEVICE_OF(logits, cross_entropy_gradient)(logits, targets, first_id, log_sum_exp);
}

void adamw(const std::vector<AdamWTensors>& tensors, const AdamWStep& step) {
  if (!tensors.empty()) MESHTRAIN_FOR_DEVICE_OF(tensors[0].weight, adamw)(tensors, step);
}

double sum_of_squares(const std::vector<at::Tensor>& tensors) {
  return tensors.empty() ? 0 : MESHTRAIN_FOR_DEVICE_OF(tensors[0], sum_of_squares)(tensors);
}

void fill_normal(const at::Tensor& out, const NormalWindow& window) {
  MESHTRAIN_FOR_DEVICE_OF(out, fill_normal)(out, window);
}

}  // namespace meshtrain::kernels
