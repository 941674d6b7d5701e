// The test cases on which each kernel is compared with its reference.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <array>

#include "diagnostics/text.h"
#include "kernels/all.h"
#include "kernels/self_check.h"

namespace meshtrain::kernels {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Generates random inputs, in the same sequence for every instance.
class Inputs {
 public:
  explicit Inputs(const at::TensorOptions& options) : options_(options) {}

  at::Tensor wide(at::IntArrayRef shape) {
    // Small inputs come from the host, independent of the kernels under test. Large ones would take
    // it too long.
    constexpr int64_t kMostOnHost = 1 << 20;
    const bool on_gpu = options_.device().is_cuda() && c10::multiply_integers(shape) > kMostOnHost;
    const at::Tensor values = at::empty(shape, on_gpu ? options_.device() : at::Device(at::kCPU));
    const auto fill = on_gpu ? gpu::fill_normal : cpu::fill_normal;
    fill(values.view({-1, shape.back()}),
         {.key = ++count_, .first_index = 0, .row_stride = shape.back(), .std = 1, .cutoff = 3});
    return values.to(options_.device());
  }
  at::Tensor operator()(at::IntArrayRef shape) { return wide(shape).to(options_); }

 private:
  at::TensorOptions options_;
  uint64_t count_ = 0;
};

// Wider than one iteration of a GPU thread block, with both aligned and unaligned rows.
constexpr int64_t kRows = 37;
constexpr int64_t kWidth = 2100;

Tensors check_matmul(Inputs& make) {
  const at::Tensor x = make({48, 64});
  const at::Tensor weight = make({40, 64});
  const Tensors results{make({48, 56}), make({48, 64}), make.wide({40, 64})};
  const at::Tensor out = results[0].narrow(1, 8, 40);
  const at::Tensor grad = make({48, 40});
  matmul(out, x, weight.t(), Write::kOverwrite);
  matmul(results[1], grad, weight, Write::kAccumulate);
  matmul(results[2], grad.t(), x, Write::kAccumulate);
  return results;
}

/// The two kinds of product in Muon's iteration on a stack of experts.
Tensors check_stacked_matmul(Inputs& make) {
  const at::Tensor x = make({3, 24, 40});
  const Tensors results{make.wide({3, 24, 24}), make({3, 24, 40})};
  matmul(results[0], x, x.mT(), Write::kOverwrite);
  matmul(results[1], make({3, 24, 24}), x, Write::kOverwrite);
  return results;
}

Tensors check_rms_norm(Inputs& make, int64_t rows, int64_t width, double offset) {
  const Tensors in{make({rows, width}), make({rows, width}), make({width})};
  const auto [sum, normed, inverse_rms] = rms_norm_forward(in[0], in[1], in[2], 1e-2, offset);
  const RmsNormGradients back = rms_norm_backward(in[0], in[1], sum, inverse_rms, in[2], offset);
  return {sum, normed, inverse_rms, back.sum, back.weight};
}

Tensors check_rope(Inputs& make, int64_t length, int64_t head_dim) {
  const at::Tensor heads = make({2, length, 4, head_dim});
  const Tensors x = heads.split(2, 2);
  const at::Tensor angles = make.wide({length, head_dim});
  rope(x[0], x[1], angles, Rotation::kForward);
  rope(x[1], x[1], angles, Rotation::kBack);
  return {heads};
}

Tensors check_gated(Inputs& make, int64_t rows, int64_t width, Activation activation) {
  const Tensors in = make({rows, 3 * width}).split(width, 1);
  const GatedRows inputs{.gate = in[0], .up = in[1]};
  const GatedRows back = gated_gradients(in[2], inputs, activation);
  return {gated_forward(inputs, activation), back.gate, back.up};
}

Tensors check_weighted_gated(Inputs& make, int64_t rows, int64_t width, Activation activation) {
  const Tensors in = make({3, rows, width}).unbind();
  const GatedRows inputs{.gate = in[0], .up = in[1], .weights = make.wide({rows})};
  const GatedRows back = gated_gradients(in[2], inputs, activation);
  return {gated_forward(inputs, activation), back.gate, back.up, back.weights};
}

/// The limit is so low that the checks' inputs reach it.
constexpr std::array<std::pair<const char*, Activation>, 3> kCheckedActivations{
    {{"SwiGLU", {.kind = Activation::Kind::kSwiglu}},
     {"GeGLU", {.kind = Activation::Kind::kGeglu}},
     {"clamped SwiGLU", {.kind = Activation::Kind::kClampedSwiglu, .limit = 1, .alpha = 1.702F}}}};

/// Numbers below `end`, in no order.
at::Tensor scattered(int64_t count, int64_t end, const at::Tensor& like) {
  return at::arange(count, at::kLong).mul(61).remainder(end).to(like.device());
}

Tensors check_sum_rows(Inputs& make, int64_t tokens, int64_t width) {
  const at::Tensor rows = make({2 * tokens, width});
  const at::Tensor slots = scattered(3 * tokens, 3 * tokens, rows).sub(tokens).view({tokens, 3});
  return {sum_rows(rows, slots, make({tokens, width})), sum_rows(rows, slots, {})};
}

/// The GEMMs of a layer of experts, of which two have no token and one has a single one.
Tensors check_grouped_matmul(Inputs& make, int64_t largest_group, int64_t dim, int64_t hidden) {
  const RowGroups groups({0, 1, 1, 1 + largest_group, 38 + largest_group});
  const at::Tensor tokens = make({groups.rows() / 2, dim});
  const GatheredRows x{tokens, scattered(groups.rows(), tokens.size(0), tokens)};
  const Tensors stacks = make({2, groups.count(), hidden, dim}).unbind();
  const Tensors grads = make({2, groups.rows(), hidden}).unbind();
  const Tensors sums = make.wide({2, groups.count(), hidden, dim}).unbind();
  grouped_weight_gradients(
      {{sums[0], Write::kOverwrite, {grads[0]}}, {sums[1], Write::kAccumulate, {grads[1]}}}, x,
      groups);
  const Tensors forward = grouped_matmul(x, {stacks[0].mT(), stacks[1].mT()}, groups);
  return {forward[0], forward[1], grouped_matmul_sum(grads, stacks, groups), sums[0], sums[1]};
}

Tensors attend(Inputs& make, const AttentionMask& mask) {
  const auto qkv = [&] {
    return Qkv{.q = make({2, mask.query_positions.size(0), 4, 64}),
               .k = make({2, mask.key_positions.size(0), 2, 64}),
               .v = make({2, mask.key_positions.size(0), 2, 64})};
  };
  const Qkv inputs = qkv();
  const Qkv gradients = qkv();
  const AttentionOutput output = attention_forward(inputs, mask, {.size = 2});
  attention_backward(gradients, make(inputs.q.sizes()), inputs, output, mask, {.size = 2});
  return {output.out, output.log_sum_exp.clamp_min(-1), gradients.q, gradients.k, gradients.v};
}

/// Uses the masks of ring attention on two ranks, with and without document masking.
Tensors check_attention(Inputs& make) {
  const Tensors pieces = at::arange(160, at::kLong).split(40);
  const at::Tensor queries = at::cat({pieces[0], pieces[3]});
  const auto documents_at = [](const at::Tensor& positions) {
    return positions.floor_divide(at::arange(30, 101, 70, at::kLong).unsqueeze(1));
  };
  Tensors results;
  for (const at::Tensor& keys : {queries, at::cat({pieces[1], pieces[2]})}) {
    for (const AttentionMask& mask :
         {AttentionMask{queries, keys},
          AttentionMask{queries, keys, documents_at(queries), documents_at(keys)}}) {
      std::ranges::copy(attend(make, mask), std::back_inserter(results));
    }
  }
  return results;
}

Tensors check_cudnn_attention(Inputs& make) {
  const at::Tensor positions = at::arange(128, at::kLong);
  return attend(make, {.query_positions = positions, .key_positions = positions});
}

/// Offsets in documents of 37 tokens in the first sample, and of 100 in the second.
at::Tensor document_offsets(int64_t length, const at::Tensor& like) {
  const at::Tensor lengths = at::arange(37, 101, 63, at::kLong).unsqueeze(1);
  return at::arange(1, length + 1, at::kLong).remainder(lengths).to(like.device());
}

Tensors check_causal_conv(Inputs& make, int64_t length, int64_t width) {
  const Tensors x = make({2, length, 2 * width}).split(width, 2);
  const ConvInputs inputs{.x = x[0],
                          .tail = make({2, 3, width}),
                          .taps = make.wide({4, width}),
                          .offsets = document_offsets(length, x[0])};
  const ConvGradients back = causal_conv_backward(x[1], make(x[0].sizes()), inputs);
  return {causal_conv_forward(inputs), x[1], back.tail, back.taps};
}

/// Two value heads share one head of keys. The decays go from weak to very strong.
Tensors check_delta_rule(Inputs& make, int64_t length, int64_t key_dim, int64_t value_dim) {
  const auto tokens = [&] {
    const Tensors parts = make({2, length, 2 * (key_dim + value_dim)})
                              .split_with_sizes({key_dim, key_dim, 2 * value_dim}, 2);
    const DeltaGateInputs gates{.a = make({2, length, 2}).mul(3),
                                .b = make({2, length, 2}),
                                .a_log = make.wide({2}),
                                .dt_bias = make.wide({2}).sub(5)};
    return DeltaTokens{.heads = {.q = parts[0].unsqueeze(2),
                                 .k = parts[1].unsqueeze(2),
                                 .v = parts[2].unflatten(2, {2, value_dim})},
                       .gates = delta_gates_forward(gates, document_offsets(length, gates.a))};
  };
  const DeltaTokens inputs = tokens();
  const DeltaTokens back = tokens();
  const Tensors outs = make({2, 2, length, 2, value_dim}).unbind();
  const Tensors states = make.wide({2, 2, 2, key_dim, value_dim}).unbind();
  const at::Tensor kept = delta_rule_forward(outs[0], states[0], inputs, /*keeps_states=*/true);
  delta_rule_backward(back, states[1], outs[1], inputs, kept);
  return {outs[0],      states[0],        kept,           states[1], back.heads.q, back.heads.k,
          back.heads.v, back.gates.decay, back.gates.beta};
}

Tensors check_gated_norm(Inputs& make, int64_t rows, int64_t head_dim) {
  const Tensors in = make({rows, 12 * head_dim}).split(3 * head_dim, 1);
  const GatedNormInputs inputs{.x = in[0], .gate = in[1], .weight = make({head_dim}), .eps = 1e-2};
  const GatedNormGradients back = gated_norm_backward(in[2], in[3], inputs);
  return {gated_norm_forward(inputs), back.x, in[2], back.weight};
}

Tensors check_cross_entropy(Inputs& make, int64_t rows, int64_t width) {
  const at::Tensor values = make({rows, width});
  const at::Tensor logits =
      empty_for_matmul(values, rows, width, values.scalar_type()).copy_(values);
  const at::Tensor targets = at::arange(rows, at::kLong).mul(61).to(logits.device());
  const at::Tensor statistics = cross_entropy_statistics(logits, targets, 7);
  cross_entropy_gradient(logits, targets, 7, statistics.select(1, 0).sub(5), 0.01);
  return {statistics, logits};
}

/// The gradient starts from values of its own, so that no rounding of the cap is magnified in it.
Tensors check_soft_cap(Inputs& make, int64_t rows, int64_t width) {
  const Tensors logits{make({rows, width}), make({rows, width})};
  soft_cap(logits[0], 1.5);
  const at::Tensor targets = at::arange(rows, at::kLong).mul(61).to(logits[1].device());
  cross_entropy_gradient(logits[1], targets, 7, make.wide({rows}).add(3), 0.01, /*cap=*/6);
  return logits;
}

Tensors check_adamw(Inputs& make, int64_t largest) {
  std::vector<AdamWTensors> tensors;
  Tensors results;
  for (const int64_t size : {int64_t{3}, largest}) {
    const at::Tensor copy = make({size});
    const AdamWTensors& entry = tensors.emplace_back(AdamWTensors{
        make.wide({size}), make.wide({size}), make.wide({size}), make.wide({size}).abs(),
        copy.scalar_type() == at::kFloat ? at::Tensor() : copy});
    results.insert(results.end(), {entry.weight, entry.exp_avg, entry.exp_avg_sq, copy});
  }
  adamw(tensors, {.number = 3,
                  .lr = 0.5,
                  .beta1 = 0.8,
                  .beta2 = 0.7,
                  .eps = 0.1,
                  .weight_decay = 0.4,
                  .gradient_scale = 0.6});
  return results;
}

Tensors check_gradient_norm(Inputs& make, int64_t largest) {
  return {sum_of_squares({make.wide({3}).mul(100), make.wide({largest})})};
}

Tensors check_initial_values(Inputs& make, int64_t rows, int64_t width) {
  const at::Tensor out = make.wide({rows, width});
  fill_normal(
      out,
      {.key = 5, .first_index = int64_t{1} << 33, .row_stride = 5000, .std = 0.5, .cutoff = 3});
  return {out};
}

Tensors check_copies(Inputs& make, int64_t width) {
  const at::Tensor out = make({3, 2 * width});
  copy_matrices({{.to = out.narrow(1, 0, width), .from = make({3, width})},
                 {.to = out.narrow(1, width + 1, 9)}});
  return {out};
}

/// A linear layer's forward, input gradient and weight gradient. Its output is the head's logits.
Tensors check_linear(Inputs& make, int64_t tokens, int64_t inputs, int64_t outputs) {
  const at::Tensor x = make({tokens, inputs});
  const at::Tensor weight = make({outputs, inputs});
  const auto logits = [&] { return empty_for_matmul(x, tokens, outputs, x.scalar_type()); };
  const Tensors results{logits(), x.new_empty(x.sizes()), make.wide(weight.sizes())};
  const at::Tensor grad = logits().copy_(make({tokens, outputs}));
  matmul(results[0], x, weight.t(), Write::kOverwrite);
  matmul(results[1], grad, weight, Write::kOverwrite);
  matmul(results[2], grad.t(), x, Write::kAccumulate);
  return results;
}

/// Returns slices of one fused QKV projection. Keys and values from other ranks instead have the
/// packed layout of context parallelism.
Qkv laid_out(Inputs& make, const AttentionCase& shape) {
  const auto& [batch, heads, kv_heads, head_dim, queries, keys, documents, window] = shape;
  const Tensors local = make({batch, queries.size(0), heads + (2 * kv_heads), head_dim})
                            .split_with_sizes({heads, kv_heads, kv_heads}, 2);
  if (!keys.defined()) return {.q = local[0], .k = local[1], .v = local[2]};
  const Tensors others = make({keys.size(0), 2, batch, kv_heads, head_dim}).unbind(1);
  return {.q = local[0], .k = others[0].transpose(0, 1), .v = others[1].transpose(0, 1)};
}

AttentionMask mask_of(const AttentionCase& shape, const at::Tensor& queries) {
  AttentionMask mask{
      .query_positions = queries,
      .key_positions = shape.key_positions.defined() ? shape.key_positions : shape.query_positions,
      .window = shape.window};
  if (!shape.documents) return mask;
  const at::Tensor lengths = at::arange(shape.batch, at::kLong).mul(130).add(701).unsqueeze(1);
  mask.query_documents = mask.query_positions.floor_divide(lengths);
  mask.key_documents = mask.key_positions.floor_divide(lengths);
  return mask;
}

/// Only some queries are compared, and only they have a gradient. So the reference can leave the
/// others out, and still give the whole gradients of the keys and values.
Tensors check_sampled_attention(Inputs& make, const AttentionCase& shape) {
  constexpr int64_t kMostSampled = 128;
  const int64_t length = shape.query_positions.size(0);
  const int64_t stride = (length / kMostSampled) | 1;  // odd, to fall on every place in a tile
  const auto sampled = [&](const at::Tensor& tensor, int64_t dim) {
    return tensor.slice(dim, (length - 1) % stride, length, stride);
  };
  const Qkv inputs = laid_out(make, shape);
  const Qkv gradients = laid_out(make, shape);
  inputs.q.mul_(3);  // An even average of thousands of values would be too small to compare.
  const at::Tensor grad_out = inputs.q.new_zeros(inputs.q.sizes());
  sampled(grad_out, 1).copy_(make(sampled(grad_out, 1).sizes()));

  const bool takes_all = variant_for(Operation::kAttention, inputs.q) != Variant::kReference;
  const auto given = [&](const at::Tensor& tensor, int64_t dim) {
    return takes_all ? tensor : sampled(tensor, dim);
  };
  const AttentionMask mask = mask_of(shape, given(shape.query_positions, 0).contiguous());
  const HeadGroups groups{.size = shape.heads / shape.kv_heads};
  const Qkv call{.q = given(inputs.q, 1), .k = inputs.k, .v = inputs.v};
  const AttentionOutput output = attention_forward(call, mask, groups);
  attention_backward({.q = given(gradients.q, 1), .k = gradients.k, .v = gradients.v},
                     given(grad_out, 1), call, output, mask, groups);
  return {takes_all ? sampled(output.out, 1) : output.out,
          (takes_all ? sampled(output.log_sum_exp, 2) : output.log_sum_exp).clamp_min(-1),
          sampled(gradients.q, 1), gradients.k, gradients.v};
}

class CheckList {
 public:
  explicit CheckList(const at::TensorOptions& options) : options_(options) {}

  template <class... Parameters, class... Sizes>
  void add(Operation operation, const std::string& shape, Tensors (*check)(Inputs&, Parameters...),
           const Sizes&... sizes) {
    checks.push_back({operation, name_of(operation) + (shape.empty() ? "" : ", " + shape),
                      [options = options_, check, sizes...] {
                        // NOLINTNEXTLINE(misc-const-correctness): `check` changes it
                        Inputs make(options);
                        return check(make, sizes...);
                      }});
  }

  std::vector<KernelCheck> checks;

 private:
  at::TensorOptions options_;
};

}  // namespace

std::vector<KernelCheck> kernel_checks(const at::TensorOptions& options) {
  CheckList list(options);
  list.add(Operation::kMatmul, "", check_matmul);
  list.add(Operation::kMatmul, "an odd vocabulary", check_linear, 16, 32, 67);
  list.add(Operation::kMatmul, "stacks", check_stacked_matmul);
  list.add(Operation::kRmsNorm, "", check_rms_norm, kRows, kWidth, 0.0);
  list.add(Operation::kRmsNorm, "narrow rows", check_rms_norm, kRows, 100, 0.0);
  list.add(Operation::kRmsNorm, "a gain of 1 + w", check_rms_norm, kRows, 100, 1.0);
  list.add(Operation::kRope, "", check_rope, 5, 20);
  for (const auto& [name, activation] : kCheckedActivations) {
    list.add(Operation::kGatedActivation, name, check_gated, kRows, kWidth, activation);
    list.add(Operation::kGatedActivation, concat(name, " of experts"), check_weighted_gated, kRows,
             kWidth, activation);
  }
  list.add(Operation::kGatedActivation, "narrow rows", check_weighted_gated, kRows, 100,
           Activation());
  list.add(Operation::kAttention, "", check_attention);
  list.add(Operation::kCudnnAttention, "", check_cudnn_attention);
  list.add(Operation::kCrossEntropy, "", check_cross_entropy, kRows, kWidth);
  list.add(Operation::kCrossEntropy, "a soft cap", check_soft_cap, kRows, kWidth);
  list.add(Operation::kAdamW, "", check_adamw, 70001);
  list.add(Operation::kGradientNorm, "", check_gradient_norm, 70001);
  list.add(Operation::kInitialValues, "", check_initial_values, kRows, kWidth);
  list.add(Operation::kCopies, "", check_copies, kWidth);
  list.add(Operation::kGroupedMatmul, "", check_grouped_matmul, 27, 64, 40);
  list.add(Operation::kGroupedMatmul, "the biases of experts", check_grouped_matmul, 27, 8, 40);
  list.add(Operation::kSumRows, "", check_sum_rows, kRows, kWidth);
  list.add(Operation::kCausalConv, "", check_causal_conv, kRows + 2, 100);
  list.add(Operation::kDeltaRule, "", check_delta_rule, 70, 20, 12);
  list.add(Operation::kGatedNorm, "", check_gated_norm, kRows, 100);
  return list.checks;
}

std::vector<KernelCheck> attention_checks(const AttentionCase& shape,
                                          const at::TensorOptions& options) {
  const bool is_ring = shape.key_positions.defined();
  const std::string text = concat(
      shape.query_positions.size(0), " tokens",
      is_ring ? concat(" on ", shape.key_positions.size(0), " keys") : "", ", ", shape.heads,
      " heads of ", shape.head_dim, " on ", shape.kv_heads, shape.documents ? ", documents" : "",
      shape.window > 0 ? concat(", a window of ", shape.window) : "");
  CheckList list(options);
  list.add(Operation::kAttention, text, check_sampled_attention, shape);
  if (!shape.documents && shape.window == 0)
    list.add(Operation::kCudnnAttention, text, check_sampled_attention, shape);
  return list.checks;
}

std::vector<KernelCheck> full_size_kernel_checks(const at::TensorOptions& options) {
  CheckList list(options);
  list.add(Operation::kMatmul, "8192 tokens", check_linear, 8192, 512, 768);
  list.add(Operation::kMatmul, "1031 tokens", check_linear, 1031, 4096, 256);
  list.add(Operation::kMatmul, "a vocabulary of 50257", check_linear, 129, 128, 50257);
  list.add(Operation::kRmsNorm, "1031 rows of 4096", check_rms_norm, 1031, 4096, 0.0);
  list.add(Operation::kRmsNorm, "8192 heads of 128", check_rms_norm, 8192, 128, 0.0);
  list.add(Operation::kRmsNorm, "1031 rows of 2560, a gain of 1 + w", check_rms_norm, 1031, 2560,
           1.0);
  list.add(Operation::kRope, "8192 tokens, heads of 128", check_rope, 8192, 128);
  list.add(Operation::kRope, "1031 tokens, heads of 64", check_rope, 1031, 64);
  list.add(Operation::kGatedActivation, "257 rows of 14336", check_gated, 257, 14336, Activation());
  list.add(Operation::kGatedActivation, "1031 rows of 768", check_weighted_gated, 1031, 768,
           Activation());
  list.add(Operation::kCrossEntropy, "a vocabulary of 50257", check_cross_entropy, 129, 50257);
  list.add(Operation::kCrossEntropy, "a soft cap on 262144 logits", check_soft_cap, 17, 262144);
  list.add(Operation::kAdamW, "4194305 values", check_adamw, 4194305);
  list.add(Operation::kGradientNorm, "4194305 values", check_gradient_norm, 4194305);
  list.add(Operation::kInitialValues, "257 rows of 4096", check_initial_values, 257, 4096);
  list.add(Operation::kCopies, "rows of 1048577", check_copies, 1048577);
  list.add(Operation::kGroupedMatmul, "1031 tokens", check_grouped_matmul, 1031, 512, 384);
  list.add(Operation::kSumRows, "257 rows of 7168", check_sum_rows, 257, 7168);
  list.add(Operation::kCausalConv, "8192 channels", check_causal_conv, 129, 8192);
  list.add(Operation::kDeltaRule, "1031 tokens, heads of 128", check_delta_rule, 1031, 128, 128);
  list.add(Operation::kGatedNorm, "1031 tokens, heads of 128", check_gated_norm, 1031, 128);
  const auto all = [](int64_t length) { return at::arange(length, at::kLong); };
  const Tensors quarters = all(4096).split(1024);
  const at::Tensor on_a_ring = at::cat({quarters[0], quarters[3]});
  for (const AttentionCase& shape : std::initializer_list<AttentionCase>{
           {.heads = 2, .kv_heads = 1, .head_dim = 128, .query_positions = all(8192)},
           {.heads = 2, .kv_heads = 2, .head_dim = 64, .query_positions = all(8192)},
           {.heads = 4,
            .kv_heads = 1,
            .head_dim = 64,
            .query_positions = all(8192),
            .documents = true},
           {.batch = 2, .heads = 8, .kv_heads = 2, .head_dim = 64, .query_positions = all(1031)},
           {.batch = 2,
            .heads = 4,
            .kv_heads = 2,
            .head_dim = 128,
            .query_positions = all(1031),
            .documents = true},
           {.heads = 2,
            .kv_heads = 1,
            .head_dim = 128,
            .query_positions = all(1031),
            .window = 300},
           {.heads = 2,
            .kv_heads = 1,
            .head_dim = 128,
            .query_positions = on_a_ring,
            .key_positions = all(4096)}}) {
    std::ranges::copy(attention_checks(shape, options), std::back_inserter(list.checks));
  }
  return list.checks;
}

}  // namespace meshtrain::kernels
