// Turns tensors into the arguments of our GPU kernels, and launches those.

#include <limits>
#include <numbers>

#include "device/gpu.h"
#include "kernels/all.h"
#include "kernels/gpu/detail/group_terms.h"
#include "kernels/gpu/launch.h"
#include "kernels/operands.h"

namespace meshtrain::kernels::gpu {
namespace {

Values values_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  check_alike(tensor, {tensor});
  return {.bytes = static_cast<char*>(tensor.data_ptr()),
          .is_bfloat16 = tensor.scalar_type() == at::kBFloat16};
}

Matrix matrix_of(const at::Tensor& tensor) {
  return {.values = values_of(tensor), .stride = tensor.defined() ? tensor.stride(0) : 0};
}

Values flat(const at::Tensor& tensor, int64_t size) {
  TORCH_CHECK(!tensor.defined() || (tensor.is_contiguous() && tensor.numel() == size),
              "a kernel expected ", size, " contiguous values");
  return values_of(tensor);
}

Teams teams_for(const at::Tensor& matrix) {
  return {.size = team_size_for(matrix.size(1)), .rows = matrix.size(0)};
}

TailedRows tailed_rows(const at::Tensor& tokens, const at::Tensor& tail) {
  return {.tokens = {.values = values_of(tokens), .stride = tokens.stride(1)},
          .sample_stride = tokens.stride(0),
          .tail = {.values = values_of(tail), .stride = tail.size(2)},
          .tail_length = tail.size(1)};
}

ConvWindow window_of(const ConvInputs& inputs) {
  inputs.check();
  return {.x = tailed_rows(inputs.x, inputs.tail),
          .taps = matrix_of(inputs.taps),
          .offsets = inputs.offsets.defined() ? inputs.offsets.const_data_ptr<int64_t>() : nullptr,
          .seq_len = inputs.x.size(1),
          .width = inputs.x.size(2)};
}

GatedHeads gated_heads(const GatedNormInputs& inputs) {
  inputs.check();
  return {.x = matrix_of(inputs.x),
          .gate = matrix_of(inputs.gate),
          .weight = values_of(inputs.weight),
          .heads = inputs.heads(),
          .width = inputs.head_dim(),
          .eps = static_cast<float>(inputs.eps)};
}

void launch(const Kernel& kernel, int64_t blocks, const at::Tensor& where) {
  TORCH_CHECK(blocks <= std::numeric_limits<int32_t>::max());
  if (blocks == 0) return;
  if (where.is_cuda()) {
    launch_on_gpu(kernel, blocks, device::current_gpu_stream());
  } else {
    host_launcher()(kernel, blocks);
  }
}

void launch_as_loops(const Kernel& kernel, int64_t blocks) {
  for (int64_t index = 0; index < blocks; ++index) {
    std::visit([&](const auto& one) { one(HostBlock{index}); }, kernel);
  }
}

template <class One>
void launch_over(One kernel, const std::vector<typename One::Entry>& entries,
                 const at::Tensor& where) {
  constexpr size_t kCapacity = List<typename One::Entry>::kCapacity;
  for (size_t first = 0; first < entries.size(); first += kCapacity) {
    int64_t blocks = 0;
    for (size_t i = 0; i < kCapacity && first + i < entries.size(); ++i) {
      kernel.list.entries[i] = entries[first + i];
      kernel.list.ends[i] = blocks += entries[first + i].blocks();
    }
    launch(kernel, blocks, where);
  }
}

}  // namespace

HostLauncher& host_launcher() {
  static HostLauncher launcher = launch_as_loops;
  return launcher;
}

RmsNormOutput rms_norm_forward(const at::Tensor& x, const at::Tensor& branch,
                               const at::Tensor& weight, double eps, double offset) {
  check_alike(x, {branch});
  RmsNormOutput output = shapes::rms_norm_forward(x, branch, weight, eps);
  launch(RmsNormForward{.x = matrix_of(x),
                        .branch = matrix_of(branch),
                        .weight = flat(weight, x.size(1)),
                        .sum = matrix_of(output.sum),
                        .normed = matrix_of(output.normed),
                        .inverse_rms = output.inverse_rms.data_ptr<float>(),
                        .width = x.size(1),
                        .eps = static_cast<float>(eps),
                        .offset = static_cast<float>(offset),
                        .teams = teams_for(x)},
         teams_for(x).blocks(), x);
  return output;
}

RmsNormGradients rms_norm_backward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                   const at::Tensor& sum, const at::Tensor& inverse_rms,
                                   const at::Tensor& weight, double offset) {
  check_alike(sum, {grad_normed, grad_sum});
  const int64_t rows = sum.size(0);
  const int64_t width = sum.size(1);
  const at::Tensor result = sum.new_empty(sum.sizes());
  launch(RmsNormBackward{.grad_normed = matrix_of(grad_normed),
                         .grad_sum = matrix_of(grad_sum),
                         .sum = matrix_of(sum),
                         .inverse_rms = one_per_row<float>(inverse_rms, sum),
                         .weight = flat(weight, width),
                         .result = matrix_of(result),
                         .width = width,
                         .offset = static_cast<float>(offset),
                         .teams = teams_for(sum)},
         teams_for(sum).blocks(), sum);
  const at::Tensor parts =
      sum.new_empty({ceil_div(rows, RmsNormWeightGradient::kRows), width}, at::kFloat);
  launch(RmsNormWeightGradient{.grad_normed = matrix_of(grad_normed),
                               .sum = matrix_of(sum),
                               .inverse_rms = inverse_rms.data_ptr<float>(),
                               .parts = matrix_of(parts),
                               .rows = rows,
                               .width = width,
                               .teams = teams_for(parts)},
         teams_for(parts).blocks(), sum);
  return {.sum = result, .weight = parts.sum(0)};
}

void rope(const at::Tensor& out, const at::Tensor& x, const at::Tensor& angles, Rotation rotation) {
  check_alike(x, {out});
  TORCH_CHECK(angles.size(0) == x.size(1) && angles.size(1) == x.size(3) &&
              angles.device() == x.device());
  const auto heads_of = [](const at::Tensor& heads) {
    return Rope::Heads{values_of(heads), {heads.stride(0), heads.stride(1), heads.stride(2)}};
  };
  launch(Rope{.out = heads_of(out),
              .x = heads_of(x),
              .angles = matrix_of(angles),
              .seq_len = x.size(1),
              .heads = static_cast<int>(x.size(2)),
              .head_dim = static_cast<int>(x.size(3)),
              .direction = rotation == Rotation::kForward ? 1.0F : -1.0F},
         x.size(0) * x.size(1), x);
}

at::Tensor gated_forward(const GatedRows& inputs, Activation activation) {
  const auto& [gate, up, weights] = inputs;
  check_alike(gate, {up});
  const at::Tensor out = shapes::gated_forward(inputs, activation);
  launch(GatedForward{.gate = matrix_of(gate),
                      .up = matrix_of(up),
                      .weights = optional_per_row(weights, gate),
                      .out = matrix_of(out),
                      .width = gate.size(1),
                      .activation = activation,
                      .teams = teams_for(gate)},
         teams_for(gate).blocks(), gate);
  return out;
}

void gated_backward(const GatedRows& gradients, const at::Tensor& grad, const GatedRows& inputs,
                    Activation activation) {
  const auto& [gate, up, weights] = inputs;
  check_alike(gate, {grad, up, gradients.gate, gradients.up});
  launch(GatedBackward{.grad = matrix_of(grad),
                       .gate = matrix_of(gate),
                       .up = matrix_of(up),
                       .weights = optional_per_row(weights, gate),
                       .grad_gate = matrix_of(gradients.gate),
                       .grad_up = matrix_of(gradients.up),
                       .grad_weights = optional_per_row(gradients.weights, gate),
                       .width = gate.size(1),
                       .activation = activation,
                       .teams = teams_for(gate)},
         teams_for(gate).blocks(), gate);
}

at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& base) {
  const at::Tensor out = shapes::sum_rows(rows, slots, base);
  check_row_sum(out, rows, slots, base);
  launch(SumRows{.rows = matrix_of(rows),
                 .slots = slots.const_data_ptr<int64_t>(),
                 .base = matrix_of(base),
                 .out = matrix_of(out),
                 .terms = slots.size(1),
                 .width = out.size(1),
                 .teams = teams_for(out)},
         teams_for(out).blocks(), out);
  return out;
}

void add_group_terms(const at::Tensor& out, const at::Tensor& terms, const at::Tensor& ends,
                     Write write) {
  TORCH_CHECK(out.sizes() == terms.sizes() && out.device() == terms.device());
  const at::Tensor rows = out.view({out.size(0), -1});
  const at::Tensor term_rows = terms.reshape(rows.sizes());
  const int64_t slices = slices_of(rows.size(1));
  launch(AddGroupTerms{.out = matrix_of(rows),
                       .terms = matrix_of(term_rows),
                       .ends = one_per_row<int32_t>(ends, rows),
                       .width = rows.size(1),
                       .slices = slices,
                       .accumulates = write == Write::kAccumulate},
         rows.size(0) * slices, out);
}

at::Tensor causal_conv_forward(const ConvInputs& inputs) {
  at::Tensor out = shapes::causal_conv_forward(inputs);
  const at::Tensor rows = out.flatten(0, 1);
  launch(CausalConv{.in = window_of(inputs), .out = matrix_of(rows), .teams = teams_for(rows)},
         teams_for(rows).blocks(), out);
  return out;
}

ConvGradients causal_conv_backward(const at::Tensor& grad_x, const at::Tensor& grad,
                                   const ConvInputs& inputs) {
  check_alike(inputs.x, {grad_x, grad});
  const ConvWindow in = window_of(inputs);
  const at::Tensor rows = grad.view({-1, in.width});
  Teams teams = teams_for(rows);
  launch(CausalConv{.in = in, .out = matrix_of(rows), .is_backward = true, .teams = teams},
         teams.blocks(), grad);
  const at::Tensor grad_tail = inputs.tail.new_empty(inputs.tail.sizes());
  teams.rows += grad_tail.size(0) * grad_tail.size(1);
  launch(CausalConvInputGradient{.in = in,
                                 .grad_sums = matrix_of(rows),
                                 .result = tailed_rows(grad_x, grad_tail),
                                 .teams = teams},
         teams.blocks(), grad);
  const at::Tensor parts =
      inputs.taps.new_empty({ceil_div(rows.size(0), kRowsInPart) * inputs.tap_count(), in.width});
  launch(CausalConvTapGradient{.in = in,
                               .grad_sums = matrix_of(rows),
                               .parts = matrix_of(parts),
                               .rows = rows.size(0),
                               .teams = teams_for(parts)},
         teams_for(parts).blocks(), grad);
  return {.tail = grad_tail, .taps = parts.view({-1, inputs.tap_count(), in.width}).sum(0)};
}

at::Tensor gated_norm_forward(const GatedNormInputs& inputs) {
  at::Tensor out = shapes::gated_norm_forward(inputs);
  const Teams teams = teams_for(out.view({-1, inputs.head_dim()}));
  launch(GatedNormForward{.in = gated_heads(inputs), .out = matrix_of(out), .teams = teams},
         teams.blocks(), out);
  return out;
}

GatedNormGradients gated_norm_backward(const at::Tensor& grad_gate, const at::Tensor& grad,
                                       const GatedNormInputs& inputs) {
  check_alike(inputs.x, {grad_gate, grad});
  const GatedHeads in = gated_heads(inputs);
  const at::Tensor grad_x = grad.new_empty(grad.sizes());
  const Teams teams = teams_for(grad_x.view({-1, in.width}));
  const at::Tensor inverse_rms = grad.new_empty({teams.rows}, at::kFloat);
  launch(GatedNormBackward{.in = in,
                           .grad = matrix_of(grad),
                           .grad_x = matrix_of(grad_x),
                           .grad_gate = matrix_of(grad_gate),
                           .inverse_rms = inverse_rms.data_ptr<float>(),
                           .teams = teams},
         teams.blocks(), grad);
  const at::Tensor parts = inverse_rms.new_empty({ceil_div(teams.rows, kRowsInPart), in.width});
  launch(GatedNormWeightGradient{.in = in,
                                 .grad = matrix_of(grad),
                                 .inverse_rms = inverse_rms.data_ptr<float>(),
                                 .parts = matrix_of(parts),
                                 .rows = teams.rows,
                                 .teams = teams_for(parts)},
         teams_for(parts).blocks(), grad);
  return {.x = grad_x, .weight = parts.sum(0)};
}

void soft_cap(const at::Tensor& logits, double cap) {
  launch(
      SoftCap{.logits = matrix_of(logits), .width = logits.size(1), .cap = static_cast<float>(cap)},
      logits.size(0), logits);
}

at::Tensor cross_entropy_statistics(const at::Tensor& logits, const at::Tensor& targets,
                                    int64_t first_id) {
  const at::Tensor statistics = shapes::cross_entropy_statistics(logits, targets, first_id);
  launch(CrossEntropyStatistics{.logits = matrix_of(logits),
                                .targets = one_per_row<int64_t>(targets, logits),
                                .statistics = statistics.data_ptr<float>(),
                                .first_id = first_id,
                                .width = logits.size(1)},
         logits.size(0), logits);
  return statistics;
}

void cross_entropy_gradient(const at::Tensor& logits, const at::Tensor& targets, int64_t first_id,
                            const at::Tensor& log_sum_exp, double z_loss, double cap) {
  TORCH_CHECK(log_sum_exp.sizes() == targets.sizes());
  launch(CrossEntropyGradient{.logits = matrix_of(logits),
                              .targets = one_per_row<int64_t>(targets, logits),
                              .log_sum_exp = matrix_of(log_sum_exp.unsqueeze(1)),
                              .first_id = first_id,
                              .width = logits.size(1),
                              .z_loss = static_cast<float>(z_loss),
                              .inverse_cap = static_cast<float>(cap > 0 ? 1 / cap : 0)},
         logits.size(0), logits);
}

void fill_normal(const at::Tensor& out, const NormalWindow& window) {
  launch(FillNormal{.out = matrix_of(out),
                    .width = out.size(1),
                    .key = window.key,
                    .first_index = window.first_index,
                    .row_stride = window.row_stride,
                    .reach = static_cast<float>(std::erf(window.cutoff / std::numbers::sqrt2)),
                    .deviation = static_cast<float>(window.std)},
         out.size(0), out);
}

void adamw(const std::vector<AdamWTensors>& tensors, const AdamWStep& step) {
  std::vector<AdamW::Entry> entries;
  for (const auto& [weight, gradient, exp_avg, exp_avg_sq, compute_copy] : tensors) {
    const int64_t size = weight.numel();
    entries.push_back({flat(weight, size), flat(gradient, size), flat(exp_avg, size),
                       flat(exp_avg_sq, size), flat(compute_copy, size), size});
  }
  launch_over(
      AdamW{.gradient_scale = static_cast<float>(step.gradient_scale),
            .rest_of_beta1 = static_cast<float>(1 - step.beta1),
            .beta2 = static_cast<float>(step.beta2),
            .rest_of_beta2 = static_cast<float>(1 - step.beta2),
            .decay = static_cast<float>(1 - (step.lr * step.weight_decay)),
            .step_size = static_cast<float>(step.lr / (1 - std::pow(step.beta1, step.number))),
            .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, step.number))),
            .eps = static_cast<float>(step.eps)},
      entries, tensors.at(0).weight);
}

at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) {
  int64_t slices = 0;
  for (const at::Tensor& tensor : tensors) slices += slices_of(tensor.numel());
  const at::Tensor sums = tensors.at(0).new_empty({slices}, at::kFloat);
  std::vector<SumOfSquares::Entry> entries;
  auto* next = sums.data_ptr<float>();
  for (const at::Tensor& tensor : tensors) {
    entries.push_back({flat(tensor, tensor.numel()), tensor.numel(), next});
    next += entries.back().blocks();
  }
  launch_over(SumOfSquares{}, entries, sums);
  return sums.sum(at::kDouble);
}

void copy_matrices(const std::vector<MatrixCopy>& copies) {
  std::vector<CopyMatrices::Entry> entries;
  for (const auto& [to, from] : copies) {
    check_alike(to, {from});
    entries.push_back(
        {matrix_of(to), matrix_of(from), to.size(0), to.size(1), slices_of(to.size(1))});
  }
  launch_over(CopyMatrices{}, entries, copies.at(0).to);
}

}  // namespace meshtrain::kernels::gpu
