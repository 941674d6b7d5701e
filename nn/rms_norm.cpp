#include "nn/rms_norm.h"

#include <cmath>

#include "kernels/rms_norm.h"

namespace meshtrain::nn {

RMSNorm::RMSNorm(Module& parent, std::string_view name, int64_t width, double eps, NormGain gain)
    : Module(parent, name),
      weight_(&add_parameter("weight", {width},
                             gain == NormGain::kWeight ? Init::ones() : Init::zeros())),
      eps_(eps),
      offset_(gain == NormGain::kWeight ? 0 : 1) {}

at::Tensor RMSNorm::forward(Tape& tape, const at::Tensor& x) {
  return tape.apply({this}, {x}, [&](const Tensors& inputs) {
    return split_ ? run_split(tape, inputs[0], *split_) : run(tape, inputs);
  })[0];
}

RMSNorm::Result RMSNorm::add_and_forward(Tape& tape, const at::Tensor& stream,
                                         const at::Tensor& branch) {
  const Tensors outputs = tape.apply({this}, {stream, branch},
                                     [&](const Tensors& inputs) { return run(tape, inputs); });
  return {.sum = outputs[1], .normed = outputs[0]};
}

// With a second input, the branch, there is a second output, the sum.
LeafResult RMSNorm::run(Tape& tape, const Tensors& inputs) {
  const auto as_rows = [width = weight_->numel()](const Tensors& tensors, size_t i) {
    return i < tensors.size() ? tensors[i].contiguous().view({-1, width}) : at::Tensor();
  };
  const std::vector<int64_t> shape = inputs[0].sizes().vec();
  const kernels::RmsNormOutput output = kernels::rms_norm_forward(
      as_rows(inputs, 0), as_rows(inputs, 1), weight_->value(), eps_, offset_);
  const auto backward = [this, &tape, as_rows, shape, sum = output.sum,
                         inverse_rms = output.inverse_rms](const Tensors& grads) {
    const at::Tensor grad = as_rows(grads, 0);
    const kernels::RmsNormGradients result = kernels::rms_norm_backward(
        grad, as_rows(grads, 1), sum, inverse_rms, weight_->value(), offset_);
    if (!weight_->is_frozen()) {
      tape.queue_weight_gradient(weight_->sum_rows(
          {.values = sum, .factors = grad, .row_scales = inverse_rms}, result.weight));
    }
    return Tensors(grads.size(), result.sum.view(shape));
  };
  Tensors outputs{output.normed.view(shape), output.sum.view(shape)};
  outputs.resize(inputs.size());
  return {.outputs = outputs, .backward = backward, .saved = {output.sum}};
}

// The ranks all-reduce one number for each token, in forward and again in backward. A feature that
// several ranks have is a separate input on each, and only the first of those changes the scale.
LeafResult RMSNorm::run_split(Tape& tape, const at::Tensor& x, const FeatureSplit& split) {
  const auto mean_over_ranks = [&split, width = weight_->numel()](const at::Tensor& terms) {
    const at::Tensor sums = terms.sum(1, /*keepdim=*/true);
    split.all_reduce(sums);
    return sums.div(width);
  };
  const auto gain = [this, &split] {
    return split.held.of(weight_->value(), 0).to(at::kFloat).add(offset_);
  };
  const at::Tensor kept =
      x.contiguous();  // A slice would keep the fused projection's output alive.
  const at::Tensor wide = kept.to(at::kFloat);
  const at::Tensor mean_square = mean_over_ranks(wide.slice(1, split.repeated).square());
  const at::Tensor scale = mean_square.add(eps_).rsqrt().masked_fill(mean_square.eq(INFINITY), NAN);
  const auto backward = [this, &tape, &split, mean_over_ranks, gain, kept,
                         scale](const Tensors& grads) {
    const at::Tensor unit = kept.mul(scale);
    const at::Tensor grad_unit = grads[0].mul(gain());
    const at::Tensor along = mean_over_ranks(grad_unit.mul(unit));
    grad_unit.slice(1, split.repeated).sub_(unit.slice(1, split.repeated).mul(along));
    if (!weight_->is_frozen()) {
      tape.queue_weight_gradient(
          weight_->sum_rows({.values = unit.mul(grads[0])}, {}, {.rows = split.held}));
    }
    return Tensors{grad_unit.mul_(scale).to(kept.scalar_type())};
  };
  return {.outputs = {wide.mul(scale).mul_(gain()).to(x.scalar_type())},
          .backward = backward,
          .saved = {kept}};
}

}  // namespace meshtrain::nn
