#include "nn/lm_head.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "kernels/cross_entropy.h"
#include "nn/detail/product.h"

namespace meshtrain::nn {
namespace {

LmHead::Strategy full_vocabulary(const Parameter& weight) {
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

at::Tensor logits_of(Product& product, const at::Tensor& rows, at::ScalarType dtype) {
  at::Tensor logits = kernels::empty_for_matmul(rows, rows.size(0), product.widths()[0], dtype);
  product.forward(logits, rows);
  return logits;
}

}  // namespace

LmHead::LmHead(Module& parent, std::string_view name, int64_t dim, int64_t vocab_size, Init init)
    : Module(parent, name),
      projection_(*this, add_parameter("weight", {vocab_size, dim}, init)),
      strategy_(full_vocabulary(weight())) {}

LmHead::LmHead(Module& parent, std::string_view name, Parameter& tied_weight)
    : Module(parent, name),
      projection_(*this, tie_parameter(tied_weight)),
      strategy_(full_vocabulary(weight())) {}

void LmHead::add_z_loss_of(Tape& tape, const at::Tensor& log_sum_exp, const at::Tensor& masked,
                           int64_t first_token) const {
  // Every tensor-parallel rank has the full rows' statistics, so the first one reports them.
  if (!z_loss_ || strategy_.first_id != 0) return;
  const at::Tensor squares = log_sum_exp.masked_fill(masked, 0).square();
  z_loss_->add(tape, squares.sum(at::kDouble));
  if (const at::Tensor& all = tape.batch().token_z_losses; all.defined())
    all.narrow(0, first_token, squares.numel()).copy_(squares);
}

at::Tensor LmHead::forward(Tape& tape, const at::Tensor& hidden) {
  const c10::NoGradGuard no_grad;
  const MicroBatch& batch = tape.batch();
  projection_.check_input(hidden);
  at::Tensor x = strategy_.input.gather(hidden.tensor_data());
  if (batch.predictors.defined()) x = x.index_select(0, batch.predictors);
  if (!batch.targets.defined()) {
    Product product({&projection_}, batch);
    const at::Tensor logits = logits_of(product, x, at::kFloat);
    if (soft_cap_ > 0) kernels::soft_cap(logits, soft_cap_);
    return strategy_.gather_logits(logits);
  }

  const at::Tensor all_targets = batch.targets.flatten();
  if (x.size(0) != all_targets.numel()) {
    throw Error(name(), " has ", x.size(0), " rows for ", all_targets.numel(),
                " targets. The stream needs one row for each token");
  }
  const at::ScalarType sum_dtype = projection_.split().out_pieces.sum_dtype(x.scalar_type());
  const at::Tensor grad_x =
      tape.wants_gradients() ? x.new_empty(x.sizes(), sum_dtype) : at::Tensor();
  const at::Tensor loss = x.new_zeros({}, at::kDouble);
  const int64_t chunk_size = tokens_per_chunk(x.size(0), strategy_.widest_part, batch.head_chunk);
  for (const Range& chunk : weight().token_chunks(batch.tokens, x.size(0), chunk_size)) {
    const at::Tensor rows = chunk.of(x, 0);
    const at::Tensor targets = chunk.of(all_targets, 0);
    Product product({&projection_}, batch, chunk.first);
    const at::Tensor logits = logits_of(product, rows, x.scalar_type());
    if (Probe* probe = tape.probe_for(Probe::Purpose::kOverflow))
      probe->check("the output of " + name(), logits);
    if (soft_cap_ > 0) kernels::soft_cap(logits, soft_cap_);
    const Tensors statistics = strategy_.statistics(logits, targets).unbind(1);
    const at::Tensor& log_sum_exp = statistics[0];
    const at::Tensor masked = targets.lt(0);
    const at::Tensor losses = log_sum_exp.sub(statistics[1]).masked_fill_(masked, 0);
    loss.add_(losses.sum(at::kDouble));
    if (const at::Tensor& all = batch.token_losses; all.defined()) chunk.of(all, 0).copy_(losses);
    if (!tape.wants_gradients()) continue;
    add_z_loss_of(tape, log_sum_exp, masked, chunk.first);
    // An infinite log-sum-exp makes a row's softmax zero, and a masked row has no target to
    // subtract.
    log_sum_exp.masked_fill_(masked, INFINITY);
    kernels::cross_entropy_gradient(logits, targets, strategy_.first_id, log_sum_exp,
                                    z_loss_ ? z_loss_->weight() : 0, soft_cap_);
    product.input_gradient(chunk.of(grad_x, 0), logits);
    product.add_gradients(logits, rows);
  }
  tape.set_loss(loss, hidden,
                grad_x.defined() ? strategy_.input.sum(grad_x).to(x.scalar_type()) : grad_x);
  return {};
}

}  // namespace meshtrain::nn
