#include "nn/lm_head.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "kernels/cross_entropy.h"

namespace meshtrain::nn {
namespace {

using kernels::Write;

LmHead::Strategy whole_vocabulary(const Parameter& weight) {
  return {.statistics =
              [](const at::Tensor& logits, const at::Tensor& targets) {
                return kernels::cross_entropy_statistics(logits, targets, 0);
              },
          .gather_logits = std::identity(),
          .widest_part = weight.shape().front()};
}

int64_t tokens_per_chunk(int64_t tokens, int64_t vocab_size, int64_t fewest) {
  constexpr int64_t kLogitsPerChunk = int64_t{1} << 22;
  const int64_t most = std::max(fewest, kLogitsPerChunk / vocab_size);
  const int64_t chunks = (tokens + most - 1) / most;
  return (tokens + chunks - 1) / chunks;
}

/// The tokens whose logits exist at one time.
struct Chunk {
  [[nodiscard]] at::Tensor of(const at::Tensor& all) const { return all.slice(0, begin, end); }

  int64_t begin;
  int64_t end;
  std::vector<int64_t> runs;  ///< for a fixed-point gradient, whose terms no chunk may cut
};

std::vector<Chunk> chunks_of(const MicroBatch& batch, int64_t vocab_size, bool in_whole_runs) {
  const int64_t tokens = batch.targets.numel();
  const int64_t size = tokens_per_chunk(tokens, vocab_size, batch.head_chunk);
  std::vector<Chunk> chunks;
  if (!in_whole_runs) {
    for (int64_t begin = 0; begin < tokens; begin += size)
      chunks.push_back({.begin = begin, .end = begin + size});
    return chunks;
  }
  int64_t end = 0;
  for (const int64_t run : token_runs(batch)) {
    if (chunks.empty() || end + run > chunks.back().begin + size) chunks.push_back({.begin = end});
    chunks.back().end = end += run;
    chunks.back().runs.push_back(run);
  }
  return chunks;
}

}  // namespace

LmHead::LmHead(Module& parent, std::string_view name, int64_t dim, int64_t vocab_size, Init init)
    : Module(parent, name),
      weight_(&add_parameter("weight", {vocab_size, dim}, init)),
      strategy_(whole_vocabulary(*weight_)) {}

LmHead::LmHead(Module& parent, std::string_view name, Parameter& tied_weight)
    : Module(parent, name),
      weight_(&tie_parameter(tied_weight)),
      strategy_(whole_vocabulary(*weight_)) {}

at::Tensor LmHead::logits_of(const at::Tensor& rows, at::ScalarType dtype) const {
  at::Tensor logits =
      kernels::empty_for_matmul(rows, rows.size(0), weight_->value().size(0), dtype);
  gemm_->forward(logits, rows, weight_->value());
  return logits;
}

void LmHead::add_z_loss_of(Tape& tape, const at::Tensor& log_sum_exp, const at::Tensor& masked,
                           int64_t first_token) const {
  // Every tensor-parallel rank has the whole rows' statistics, so the first one reports them.
  if (!z_loss_ || strategy_.first_id != 0) return;
  const at::Tensor squares = log_sum_exp.masked_fill(masked, 0).square();
  z_loss_->add(tape, squares.sum(at::kDouble));
  if (const at::Tensor& all = tape.batch().token_z_losses; all.defined())
    all.narrow(0, first_token, squares.numel()).copy_(squares);
}

void LmHead::write_input_gradient(const at::Tensor& grad_x, const at::Tensor& grad_logits) const {
  const Pieces& pieces = strategy_.pieces;
  if (pieces.count == 0) {
    gemm_->input_gradient(grad_x, grad_logits, weight_->value(), Write::kOverwrite);
    return;
  }
  sum_pairwise(grad_x, pieces.count, [&](const at::Tensor& to, int64_t i) {
    gemm_->input_gradient(to, pieces.of(grad_logits, 1, i), pieces.of(weight_->value(), 0, i),
                          Write::kOverwrite);
  });
}

at::Tensor LmHead::forward(Tape& tape, const at::Tensor& hidden) {
  const c10::NoGradGuard no_grad;
  gemm_.check_input(hidden, *weight_);
  at::Tensor x = strategy_.input.gather(hidden.tensor_data());
  if (tape.batch().predictors.defined()) x = x.index_select(0, tape.batch().predictors);
  if (!tape.batch().targets.defined()) return strategy_.gather_logits(logits_of(x, at::kFloat));

  const at::Tensor all_targets = tape.batch().targets.flatten();
  if (x.size(0) != all_targets.numel()) {
    throw Error(name(), " has ", x.size(0), " rows for ", all_targets.numel(),
                " targets. The stream needs one row for each token");
  }
  const at::ScalarType sum_dtype = strategy_.pieces.count > 0 ? at::kFloat : x.scalar_type();
  const at::Tensor grad_x =
      tape.wants_gradients() ? x.new_empty(x.sizes(), sum_dtype) : at::Tensor();
  const at::Tensor loss = x.new_zeros({}, at::kDouble);
  const bool is_fixed_point = weight_->gradient_limbs() > 0;
  for (const Chunk& chunk : chunks_of(tape.batch(), strategy_.widest_part, is_fixed_point)) {
    const at::Tensor rows = chunk.of(x);
    const at::Tensor targets = chunk.of(all_targets);
    const at::Tensor logits = logits_of(rows, x.scalar_type());
    if (Probe* probe = tape.probe_for(Probe::Purpose::kOverflow))
      probe->check("the output of " + name(), logits);
    const Tensors statistics = strategy_.statistics(logits, targets).unbind(1);
    const at::Tensor& log_sum_exp = statistics[0];
    const at::Tensor masked = targets.lt(0);
    const at::Tensor losses = log_sum_exp.sub(statistics[1]).masked_fill_(masked, 0);
    loss.add_(losses.sum(at::kDouble));
    if (const at::Tensor& all = tape.batch().token_losses; all.defined())
      chunk.of(all).copy_(losses);
    if (!tape.wants_gradients()) continue;
    add_z_loss_of(tape, log_sum_exp, masked, chunk.begin);
    // An infinite log-sum-exp makes a row's softmax zero, and a masked row has no target to
    // subtract.
    log_sum_exp.masked_fill_(masked, INFINITY);
    kernels::cross_entropy_gradient(logits, targets, strategy_.first_id, log_sum_exp,
                                    z_loss_ ? z_loss_->weight() : 0);
    write_input_gradient(chunk.of(grad_x), logits);
    if (weight_->is_frozen()) continue;
    if (is_fixed_point) {
      add_gradient_terms(*weight_, logits, rows, chunk.runs);
    } else {
      const auto [gradient, write] = weight_->claim_gradient();
      gemm_->weight_gradient(gradient, logits, rows, write);
    }
  }
  tape.set_loss(loss, hidden,
                grad_x.defined() ? strategy_.input.sum(grad_x).to(x.scalar_type()) : grad_x);
  return {};
}

}  // namespace meshtrain::nn
