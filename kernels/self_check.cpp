#include "kernels/self_check.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "diagnostics/text.h"
#include "kernels/all.h"

namespace meshtrain::kernels {
namespace {

using Tensors = std::vector<at::Tensor>;

/// The same values each time that it is made.
class Inputs {
 public:
  explicit Inputs(const at::TensorOptions& options) : options_(options) {}

  at::Tensor wide(at::IntArrayRef shape) {
    const at::Tensor values = at::empty(shape);
    cpu::fill_normal(values.view({1, -1}),
                     {.key = ++count_, .first_index = 0, .row_stride = 0, .std = 1, .cutoff = 3});
    return values.to(options_.device());
  }
  at::Tensor operator()(at::IntArrayRef shape) { return wide(shape).to(options_); }

 private:
  at::TensorOptions options_;
  uint64_t count_ = 0;
};

// More than one turn of a block, and rows that lie both on and off the alignment of a vector.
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

Tensors check_rms_norm(Inputs& make) {
  const Tensors in{make({kRows, kWidth}), make({kRows, kWidth}), make({kWidth})};
  const auto [sum, normed, inverse_rms] = rms_norm_forward(in[0], in[1], in[2], 1e-2);
  const RmsNormGradients back = rms_norm_backward(in[0], in[1], sum, inverse_rms, in[2]);
  return {sum, normed, inverse_rms, back.sum, back.weight};
}

Tensors check_rope(Inputs& make) {
  const Tensors x{make({2, 5, 3, 20}), make({2, 5, 3, 20})};
  const at::Tensor angles = make.wide({5, 20});
  rope(x[0], x[1], angles, Rotation::kForward);
  rope(x[1], x[1], angles, Rotation::kBack);
  return x;
}

Tensors check_swiglu(Inputs& make) {
  const Tensors in = make({kRows, 3 * kWidth}).split(kWidth, 1);
  return {swiglu_forward(in[0], in[1]), swiglu_backward(in[2], in[0], in[1])};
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

/// As on a ring of two ranks, with and without documents.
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

Tensors check_cross_entropy(Inputs& make) {
  const at::Tensor logits = make({kRows, kWidth});
  const at::Tensor targets = at::arange(kRows, at::kLong).mul(61).to(logits.device());
  const at::Tensor statistics = cross_entropy_statistics(logits, targets, 7);
  cross_entropy_gradient(logits, targets, 7, statistics.select(1, 0).sub(5));
  return {statistics, logits};
}

Tensors check_adamw(Inputs& make) {
  std::vector<AdamWTensors> tensors;
  Tensors results;
  for (const int64_t size : {3, 70001}) {
    const at::Tensor copy = make({size});
    const AdamWTensors& own = tensors.emplace_back(AdamWTensors{
        make.wide({size}), make.wide({size}), make.wide({size}), make.wide({size}).abs(),
        copy.scalar_type() == at::kFloat ? at::Tensor() : copy});
    results.insert(results.end(), {own.weight, own.exp_avg, own.exp_avg_sq, copy});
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

Tensors check_gradient_norm(Inputs& make) {
  return {sum_of_squares({make.wide({3}).mul(100), make.wide({70001})})};
}

Tensors check_initial_values(Inputs& make) {
  const at::Tensor out = make.wide({kRows, kWidth});
  fill_normal(
      out,
      {.key = 5, .first_index = int64_t{1} << 33, .row_stride = 5000, .std = 0.5, .cutoff = 3});
  return {out};
}

Tensors check_copies(Inputs& make) {
  const at::Tensor out = make({3, 2 * kWidth});
  copy_matrices({{.to = out.narrow(1, 0, kWidth), .from = make({3, kWidth})},
                 {.to = out.narrow(1, kWidth + 1, 9)}});
  return {out};
}

/// Empty if they agree.
std::string difference(const Tensors& ours, const Tensors& plain, double tolerance) {
  for (size_t i = 0; i < plain.size(); ++i) {
    const at::Tensor expected = plain[i].to(at::kDouble);
    const double error = ours.at(i).to(at::kDouble).sub(expected).abs().max().item<double>() /
                         expected.abs().max().clamp_min(1e-30).item<double>();
    if (!(error <= tolerance))
      return concat("its result ", i + 1, " is off by ", error, " of the largest value");
  }
  return "";
}

}  // namespace

std::vector<KernelCheck> kernel_checks(const at::TensorOptions& options) {
  const auto on_inputs = [&](Tensors (*check)(Inputs&)) {
    return [options, check] {
      Inputs make(options);
      return check(make);
    };
  };
  return {{Operation::kMatmul, "matrix product", on_inputs(check_matmul)},
          {Operation::kRmsNorm, "RMSNorm", on_inputs(check_rms_norm)},
          {Operation::kRope, "RoPE", on_inputs(check_rope)},
          {Operation::kSwiglu, "SwiGLU", on_inputs(check_swiglu)},
          {Operation::kAttention, "flash attention", on_inputs(check_attention)},
          {Operation::kCudnnAttention, "cuDNN attention", on_inputs(check_cudnn_attention)},
          {Operation::kCrossEntropy, "cross-entropy", on_inputs(check_cross_entropy)},
          {Operation::kAdamW, "AdamW", on_inputs(check_adamw)},
          {Operation::kGradientNorm, "gradient norm", on_inputs(check_gradient_norm)},
          {Operation::kInitialValues, "initial values", on_inputs(check_initial_values)},
          {Operation::kCopies, "FSDP copy", on_inputs(check_copies)}};
}

std::vector<std::string> use_gpu_kernels_that_pass(const std::vector<KernelCheck>& checks,
                                                   at::ScalarType dtype) {
  std::vector<std::string> reports;
  for (const KernelCheck& check : checks) {
    std::string fault;
    try {
      force_variant(check.operation, Variant::kReference);
      const Tensors plain = check.run();
      force_variant(check.operation, Variant::kGpu);
      fault = difference(check.run(), plain, dtype == at::kFloat ? 1e-4 : 0x1p-5);
    } catch (const c10::Error& error) {
      fault = error.what_without_backtrace();
    } catch (const std::runtime_error& error) {
      fault = error.what();
    }
    if (fault.empty()) continue;
    force_variant(check.operation, Variant::kReference);
    reports.push_back(concat("the GPU's ", check.name, " kernel failed its check (",
                             fault.substr(0, fault.find('\n')),
                             "). Its slower reference takes over"));
  }
  return reports;
}

}  // namespace meshtrain::kernels
