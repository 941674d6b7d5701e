#include "kernels/dispatch.h"

#include <ATen/ops/empty.h>

#include <array>
#include <utility>

#include "kernels/all.h"
#include "kernels/detail/traced_kernel.h"
#include "kernels/fixed_order.h"
#include "kernels/fixed_point.h"

#define MESHTRAIN_TRACED(name, kernel) detail::TracedKernel("meshtrain::" #name, kernel)
#define MESHTRAIN_VARIANT(operation, tensor, name)                                                \
  MESHTRAIN_TRACED(name, (std::array{&cpu::name, &gpu::name, &reference::name, &shapes::name}.at( \
                             static_cast<size_t>(variant_for(Operation::operation, tensor)))))

namespace meshtrain::kernels {
namespace {

// Process-wide state, like the choice of instruction set.
auto& forced_variants() {
  static std::array<std::optional<Variant>, static_cast<size_t>(Operation::kCount)> forced;
  return forced;
}

bool& order_is_fixed() {
  thread_local bool is_fixed = false;
  return is_fixed;
}

}  // namespace

FixedOrder::FixedOrder(bool on) : was_on_(std::exchange(order_is_fixed(), on)) {}
FixedOrder::~FixedOrder() { order_is_fixed() = was_on_; }
bool FixedOrder::is_on() { return order_is_fixed(); }

void force_variant(Operation operation, std::optional<Variant> variant) {
  forced_variants().at(static_cast<size_t>(operation)) = variant;
}

void force_variant_of_all(std::optional<Variant> variant) { forced_variants().fill(variant); }

std::optional<Variant> forced_variant(Operation operation) {
  return forced_variants().at(static_cast<size_t>(operation));
}

Variant variant_for(Operation operation, const at::Tensor& tensor) {
  if (tensor.is_meta()) return Variant::kShapes;
  return forced_variant(operation).value_or(tensor.is_cpu() ? Variant::kCpu : Variant::kGpu);
}

std::string name_of(Operation operation) {
  constexpr std::array<const char*, static_cast<size_t>(Operation::kCount)> kNames{
      "GEMM",          "RMSNorm",           "RoPE",          "gated activation",
      "attention",     "cuDNN attention",   "cross-entropy", "AdamW",
      "gradient norm", "initial values",    "FSDP copy",     "grouped GEMM",
      "row sum",       "short convolution", "delta rule",    "gated RMSNorm"};
  return kNames.at(static_cast<size_t>(operation));
}

std::string kernel_serving(Operation operation, const at::TensorOptions& options) {
  const at::Tensor heads = at::empty({1, 2048, 1, 128}, options);
  const Variant variant = variant_for(operation, heads);
  if (variant == Variant::kReference) return "the reference";
  return variant == Variant::kCpu ? cpu::kernel_name(operation, heads.scalar_type())
                                  : gpu::kernel_name(operation, heads);
}

void matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, Write write) {
  MESHTRAIN_VARIANT(kMatmul, out, matmul)(out, a, b, write);
}

RmsNormOutput rms_norm_forward(const at::Tensor& x, const at::Tensor& branch,
                               const at::Tensor& weight, double eps, double offset) {
  return MESHTRAIN_VARIANT(kRmsNorm, x, rms_norm_forward)(x, branch, weight, eps, offset);
}

RmsNormGradients rms_norm_backward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                   const at::Tensor& sum, const at::Tensor& inverse_rms,
                                   const at::Tensor& weight, double offset) {
  return MESHTRAIN_VARIANT(kRmsNorm, sum, rms_norm_backward)(grad_normed, grad_sum, sum,
                                                             inverse_rms, weight, offset);
}

void rope(const at::Tensor& out, const at::Tensor& x, const at::Tensor& angles, Rotation rotation) {
  MESHTRAIN_VARIANT(kRope, x, rope)(out, x, angles, rotation);
}

at::Tensor gated_forward(const GatedRows& inputs, Activation activation) {
  return MESHTRAIN_VARIANT(kGatedActivation, inputs.gate, gated_forward)(inputs, activation);
}

void gated_backward(const GatedRows& gradients, const at::Tensor& grad, const GatedRows& inputs,
                    Activation activation) {
  const auto kernel = MESHTRAIN_VARIANT(kGatedActivation, inputs.gate, gated_backward);
  kernel(gradients, grad, inputs, activation);
}

GatedRows gated_gradients(const at::Tensor& grad, const GatedRows& inputs, Activation activation) {
  const auto& [gate, up, weights] = inputs;
  GatedRows gradients;
  if (weights.defined()) {
    gradients = {.gate = gate.new_empty(gate.sizes()),
                 .up = up.new_empty(up.sizes()),
                 .weights = weights.new_empty(weights.sizes())};
  } else {
    const int64_t width = gate.size(1);
    const at::Tensor both = gate.new_empty({gate.size(0), 2 * width});
    gradients = {.gate = both.narrow(1, 0, width), .up = both.narrow(1, width, width)};
  }
  gated_backward(gradients, grad, inputs, activation);
  return gradients;
}

std::vector<at::Tensor> grouped_matmul(const GatheredRows& rows,
                                       const std::vector<at::Tensor>& stacks,
                                       const RowGroups& groups) {
  return MESHTRAIN_VARIANT(kGroupedMatmul, rows.matrix, grouped_matmul)(rows, stacks, groups);
}

at::Tensor grouped_matmul_sum(const std::vector<at::Tensor>& inputs,
                              const std::vector<at::Tensor>& stacks, const RowGroups& groups) {
  const auto kernel = MESHTRAIN_VARIANT(kGroupedMatmul, inputs.at(0), grouped_matmul_sum);
  return kernel(inputs, stacks, groups);
}

void grouped_weight_gradients(const std::vector<StackGradient>& targets, const GatheredRows& x,
                              const RowGroups& groups) {
  if (targets.empty()) return;
  MESHTRAIN_VARIANT(kGroupedMatmul, x.matrix, grouped_weight_gradients)(targets, x, groups);
}

at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& base) {
  return MESHTRAIN_VARIANT(kSumRows, rows, sum_rows)(rows, slots, base);
}

AttentionOutput attention_forward(const Qkv& inputs, const AttentionMask& mask, HeadGroups groups) {
  return MESHTRAIN_VARIANT(kAttention, inputs.q, attention_forward)(inputs, mask, groups);
}

void attention_backward(const Qkv& gradients, const at::Tensor& grad_out, const Qkv& inputs,
                        const AttentionOutput& output, const AttentionMask& mask,
                        HeadGroups groups) {
  const auto kernel = MESHTRAIN_VARIANT(kAttention, inputs.q, attention_backward);
  kernel(gradients, grad_out, inputs, output, mask, groups);
}

at::Tensor causal_conv_forward(const ConvInputs& inputs) {
  return MESHTRAIN_VARIANT(kCausalConv, inputs.x, causal_conv_forward)(inputs);
}

ConvGradients causal_conv_backward(const at::Tensor& grad_x, const at::Tensor& grad,
                                   const ConvInputs& inputs) {
  return MESHTRAIN_VARIANT(kCausalConv, grad, causal_conv_backward)(grad_x, grad, inputs);
}

at::Tensor delta_rule_forward(const at::Tensor& out, const at::Tensor& state,
                              const DeltaTokens& inputs, bool keeps_states) {
  return MESHTRAIN_VARIANT(kDeltaRule, out, delta_rule_forward)(out, state, inputs, keeps_states);
}

void delta_rule_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                         const at::Tensor& grad_out, const DeltaTokens& inputs,
                         const at::Tensor& chunk_states) {
  const auto kernel = MESHTRAIN_VARIANT(kDeltaRule, grad_out, delta_rule_backward);
  kernel(gradients, grad_state, grad_out, inputs, chunk_states);
}

at::Tensor gated_norm_forward(const GatedNormInputs& inputs) {
  return MESHTRAIN_VARIANT(kGatedNorm, inputs.x, gated_norm_forward)(inputs);
}

GatedNormGradients gated_norm_backward(const at::Tensor& grad_gate, const at::Tensor& grad,
                                       const GatedNormInputs& inputs) {
  return MESHTRAIN_VARIANT(kGatedNorm, grad, gated_norm_backward)(grad_gate, grad, inputs);
}

void soft_cap(const at::Tensor& logits, double cap) {
  MESHTRAIN_VARIANT(kCrossEntropy, logits, soft_cap)(logits, cap);
}

at::Tensor cross_entropy_statistics(const at::Tensor& logits, const at::Tensor& targets,
                                    int64_t first_id) {
  return MESHTRAIN_VARIANT(kCrossEntropy, logits, cross_entropy_statistics)(logits, targets,
                                                                            first_id);
}

void cross_entropy_gradient(const at::Tensor& logits, const at::Tensor& targets, int64_t first_id,
                            const at::Tensor& log_sum_exp, double z_loss, double cap) {
  const auto kernel = MESHTRAIN_VARIANT(kCrossEntropy, logits, cross_entropy_gradient);
  kernel(logits, targets, first_id, log_sum_exp, z_loss, cap);
}

void adamw(const std::vector<AdamWTensors>& tensors, const AdamWStep& step) {
  if (!tensors.empty()) MESHTRAIN_VARIANT(kAdamW, tensors[0].weight, adamw)(tensors, step);
}

at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) {
  return MESHTRAIN_VARIANT(kGradientNorm, tensors.at(0), sum_of_squares)(tensors);
}

void add_products(const at::Tensor& sum, FixedPoint& format, const at::Tensor& a,
                  const at::Tensor& b, std::span<const int64_t> runs, Write write) {
  if (!sum.is_meta())
    MESHTRAIN_TRACED(add_products, &cpu::add_products)(sum, format, a, b, runs, write);
}

void add_rows(const at::Tensor& sum, FixedPoint& format, const RowTerms& terms) {
  if (!sum.is_meta()) MESHTRAIN_TRACED(add_rows, &cpu::add_rows)(sum, format, terms);
}

void fill_normal(const at::Tensor& out, const NormalWindow& window) {
  MESHTRAIN_VARIANT(kInitialValues, out, fill_normal)(out, window);
}

void copy_matrices(const std::vector<MatrixCopy>& copies) {
  if (!copies.empty()) MESHTRAIN_VARIANT(kCopies, copies[0].to, copy_matrices)(copies);
}

}  // namespace meshtrain::kernels
