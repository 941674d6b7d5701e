#include "nn/linear.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <numeric>

#include "diagnostics/error.h"

namespace meshtrain::nn {
namespace {

using kernels::Write;
using Layers = std::vector<Linear*>;

/// Joins matrices along `dim`, without copying, wherever one continues the one before in memory.
Tensors join_neighbours(const Tensors& matrices, int64_t dim) {
  Tensors joined;
  for (const at::Tensor& next : matrices) {
    if (joined.empty()) {
      joined.push_back(next);
      continue;
    }
    at::Tensor& last = joined.back();
    const int64_t end = last.storage_offset() + (last.size(dim) * last.stride(dim));
    if (next.is_alias_of(last) && next.strides() == last.strides() &&
        next.storage_offset() == end && last.stride(1) == 1) {
      std::vector<int64_t> sizes = last.sizes().vec();
      sizes[dim] += next.size(dim);
      last = last.as_strided(sizes, last.strides());
    } else {
      joined.push_back(next);
    }
  }
  return joined;
}

at::Tensor used_rows(const Linear& layer, const at::Tensor& matrix) {
  const auto& rows = layer.strategy().rows;
  return rows ? matrix.narrow(0, rows->first, rows->count) : matrix;
}

Tensors weights_of(const Layers& layers) {
  Tensors weights;
  for (const Linear* layer : layers) weights.push_back(used_rows(*layer, layer->weight().value()));
  return weights;
}

/// Calls `use(matrix, columns)` with each run of neighbouring matrices and its columns of `wide`.
void for_each_run(const Tensors& matrices, const at::Tensor& wide,
                  c10::function_ref<void(const at::Tensor&, const at::Tensor&)> use) {
  int64_t column = 0;
  for (const at::Tensor& run : join_neighbours(matrices, 0)) {
    use(run, wide.narrow(1, column, run.size(0)));
    column += run.size(0);
  }
}

void project(const Layers& layers, const at::Tensor& out, const at::Tensor& x) {
  if (const Pieces& pieces = layers.front()->strategy().in_pieces; pieces.count > 0) {
    for_each_run(weights_of(layers), out, [&](const at::Tensor& weight, const at::Tensor& columns) {
      sum_pairwise(columns, pieces.count, [&](const at::Tensor& to, int64_t i) {
        layers.front()->gemm()->forward(to, pieces.of(x, 1, i), pieces.of(weight, 1, i));
      });
    });
    return;
  }
  for_each_run(weights_of(layers), out, [&](const at::Tensor& weight, const at::Tensor& columns) {
    layers.front()->gemm()->forward(columns, x, weight);
  });
}

/// The term of one piece, which has some output features of each layer.
void input_gradient_of_piece(const Layers& layers, const at::Tensor& grad_x, const at::Tensor& grad,
                             int64_t index) {
  Write write = Write::kOverwrite;
  int64_t column = 0;
  for (const Linear* layer : layers) {
    const Pieces& pieces = layer->strategy().out_pieces;
    const at::Tensor& weight = layer->weight().value();
    layer->gemm()->input_gradient(
        grad_x, pieces.of(grad.narrow(1, column, weight.size(0)), 1, index),
        pieces.of(weight, 0, index), std::exchange(write, Write::kAccumulate));
    column += weight.size(0);
  }
}

void input_gradient(const Layers& layers, const at::Tensor& grad_x, const at::Tensor& grad) {
  if (const int64_t pieces = layers.front()->strategy().out_pieces.count; pieces > 0) {
    sum_pairwise(grad_x, pieces, [&](const at::Tensor& to, int64_t i) {
      input_gradient_of_piece(layers, to, grad, i);
    });
    return;
  }
  Write write = Write::kOverwrite;
  for_each_run(weights_of(layers), grad, [&](const at::Tensor& weight, const at::Tensor& columns) {
    layers.front()->gemm()->input_gradient(grad_x, columns, weight,
                                           std::exchange(write, Write::kAccumulate));
  });
}

/// A sum of pieces is rounded only once the ranks have added theirs.
std::optional<at::ScalarType> dtype_of_sum(const Pieces& pieces) {
  return pieces.count > 0 ? std::optional(at::kFloat) : std::nullopt;
}

struct Exchanged {
  at::Tensor all_rows;  ///< the GEMM's operand
  std::function<at::Tensor()> result;
};

/// All-gather, GEMM, reduce-scatter. Forward and backward differ in which slot does which.
Exchanged gemm_between(const ExchangeSlot& gather, const ExchangeSlot& sum, const at::Tensor& rows,
                       const RowGemm& gemm) {
  if (sum.empty()) {
    const GatheredGemm gathered = gather.gather_then_gemm(rows, gemm);
    return {.all_rows = gathered.all_rows, .result = sum.start_sum(gathered.result)};
  }
  const at::Tensor all_rows = gather.gather(rows);
  return {.all_rows = all_rows, .result = sum.gemm_then_sum(all_rows, gemm)};
}

void add_weight_gradients(const Layers& layers, const at::Tensor& grad, const at::Tensor& x) {
  std::vector<Parameter::GradientTarget> targets;
  for (const Linear* layer : layers) {
    if (layer->strategy().rows) layer->weight().gradient();  // zeroes the rows that are not used
    targets.push_back(layer->weight().claim_gradient());
  }
  const auto is_fresh = [](const auto& target) { return target.write == Write::kOverwrite; };
  const Write write =
      std::ranges::all_of(targets, is_fresh) ? Write::kOverwrite : Write::kAccumulate;
  Tensors matrices;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (targets[i].write != write) targets[i].tensor.zero_();
    matrices.push_back(used_rows(*layers[i], targets[i].tensor));
  }
  for_each_run(matrices, grad, [&](const at::Tensor& matrix, const at::Tensor& columns) {
    layers.front()->gemm()->weight_gradient(matrix, columns, x, write);
  });
}

/// `grad` has the columns of all the layers, of which the frozen ones are left out. Fixed-point
/// sums each have their own format, and so their own GEMM.
void queue_weight_gradients(Tape& tape, const Layers& layers, const std::vector<int64_t>& widths,
                            const at::Tensor& grad, const at::Tensor& x) {
  const bool is_fixed_point = layers.front()->weight().gradient_limbs() > 0;
  const auto queue = [&](const Layers& trained, const at::Tensor& columns) {
    if (is_fixed_point) {
      tape.queue_weight_gradient([layer = trained.front(), columns, x, &tape] {
        add_gradient_terms(layer->weight(), columns, x, token_runs(tape.batch()));
      });
      return;
    }
    tape.queue_weight_gradient(
        [trained, columns, x] { add_weight_gradients(trained, columns, x); });
  };
  const auto is_frozen = [](const Linear* layer) { return layer->weight().is_frozen(); };
  if (!is_fixed_point && std::ranges::none_of(layers, is_frozen)) {
    queue(layers, grad);
    return;
  }
  const Tensors columns = grad.split_with_sizes(widths, 1);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!is_frozen(layers[i])) queue({layers[i]}, columns[i]);
  }
}

// A bias meets the output after any reduce-scatter, so that it is added once.

void add_biases(const Layers& layers, const std::vector<int64_t>& widths, const at::Tensor& out) {
  int64_t column = 0;
  for (size_t i = 0; i < layers.size(); column += widths[i++]) {
    if (const Parameter* bias = layers[i]->bias()) {
      out.narrow(1, column, widths[i]).add_(used_rows(*layers[i], bias->value()));
    }
  }
}

void queue_bias_gradients(Tape& tape, const Layers& layers, const Tensors& grads) {
  for (size_t i = 0; i < layers.size(); ++i) {
    const Linear* layer = layers[i];
    if (layer->bias() == nullptr || layer->bias()->is_frozen()) continue;
    if (layer->bias()->gradient_limbs() > 0) {
      queue_gradient_terms(tape, *layer->bias(), {.values = grads[i]});
      continue;
    }
    tape.queue_weight_gradient([layer, sum = grads[i].sum(0, /*keepdim=*/false, at::kFloat)] {
      used_rows(*layer, layer->bias()->gradient()).add_(sum);
    });
  }
}

/// `inputs` is `x`, and perhaps a residual.
LeafResult run(Tape& tape, const Layers& layers, const Tensors& inputs) {
  const Linear::Strategy& strategy = layers.front()->strategy();
  for (const Linear* layer : layers) layer->gemm().check_input(inputs[0], layer->weight());
  std::vector<int64_t> widths;
  for (const at::Tensor& weight : weights_of(layers)) widths.push_back(weight.size(0));
  at::Tensor x;
  const at::Tensor out = tape.costly([&] {
    const int64_t width = std::accumulate(widths.begin(), widths.end(), int64_t{0});
    const auto write = [&](const at::Tensor& to, const at::Tensor& rows) {
      project(layers, to, rows);
    };
    const Exchanged projected =
        gemm_between(strategy.input, strategy.output, inputs[0],
                     {.width = width, .write = write, .dtype = dtype_of_sum(strategy.in_pieces)});
    x = projected.all_rows;
    const at::Tensor result = projected.result().to(x.scalar_type());
    add_biases(layers, widths, result);
    return Tensors{inputs.size() > 1 ? result.add_(inputs[1]) : result};
  })[0];
  if (!x.defined()) x = strategy.input.gather(inputs[0]);  // a recomputation that kept `out`

  const auto backward = [&tape, &strategy, layers, widths, x,
                         has_residual = inputs.size() > 1](const Tensors& grads) {
    const Tensors joined = join_neighbours(grads, 1);
    const auto write = [&](const at::Tensor& to, const at::Tensor& rows) {
      input_gradient(layers, to, rows);
    };
    const Exchanged grad_x = gemm_between(
        strategy.output, strategy.input, joined.size() == 1 ? joined[0] : at::cat(joined, 1),
        {.width = x.size(1), .write = write, .dtype = dtype_of_sum(strategy.out_pieces)});
    queue_weight_gradients(tape, layers, widths, grad_x.all_rows, x);
    queue_bias_gradients(tape, layers, grads);
    const at::Tensor result = grad_x.result().to(x.scalar_type());
    return has_residual ? Tensors{result, grads[0]} : Tensors{result};
  };
  return {.outputs = layers.size() == 1 ? Tensors{out} : out.split_with_sizes(widths, 1),
          .backward = backward,
          .saved = {x}};
}

}  // namespace

Linear::Linear(Module& parent, std::string_view name, int64_t in_features, int64_t out_features,
               Init init)
    : Module(parent, name), weight_(&add_parameter("weight", {out_features, in_features}, init)) {}

at::Tensor Linear::forward(Tape& tape, const at::Tensor& x, const at::Tensor& residual) {
  return tape.apply({this}, residual.defined() ? Tensors{x, residual} : Tensors{x},
                    [&](const Tensors& inputs) { return run(tape, {this}, inputs); })[0];
}

Tensors Linear::forward_together(Tape& tape, const at::Tensor& x, const Layers& layers) {
  const Strategy& first = layers.at(0)->strategy();
  for (const Linear* layer : layers) {
    if (layer->strategy().input != first.input || layer->strategy().output != first.output) {
      throw Error(layer->name(), " and ", layers[0]->name(),
                  " run together, so the plan must split them the same way");
    }
    if (layer->gemm() != layers[0]->gemm()) {
      throw Error(layer->name(), " and ", layers[0]->name(),
                  " run together, so they must share one WeightGemm");
    }
  }
  return tape.apply({layers.begin(), layers.end()}, {x},
                    [&](const Tensors& inputs) { return run(tape, layers, inputs); });
}

}  // namespace meshtrain::nn
