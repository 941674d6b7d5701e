#include "nn/attention_core.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "device/transfer.h"
#include "kernels/dispatch.h"
#include "kernels/rope.h"
#include "nn/detail/attention_sinks.h"

namespace meshtrain::nn {
namespace {

using kernels::AttentionOutput;
using kernels::Qkv;
using kernels::Rotation;

kernels::AttentionMask mask_of(const LocalAttention& attention, const at::Tensor& key_positions) {
  kernels::AttentionMask mask{.query_positions = attention.query_positions,
                              .key_positions = key_positions,
                              .window = attention.window};
  if (attention.documents.defined()) {
    mask.query_documents = attention.documents.index_select(1, attention.query_positions);
    mask.key_documents = attention.documents.index_select(1, key_positions);
  }
  return mask;
}

Qkv split_heads(const Tensors& rows, int64_t batch, int64_t head_dim) {
  const auto split = [&](const at::Tensor& x) {
    return x.view({batch, x.size(0) / batch, x.size(1) / head_dim, head_dim});
  };
  return {.q = split(rows[0]), .k = split(rows[1]), .v = split(rows[2])};
}

/// Allocates three column slices of one matrix. As gradients, they are then already in the layout
/// of the fused QKV GEMM.
Tensors empty_side_by_side(const at::Tensor& like, const std::vector<int64_t>& widths) {
  return like.new_empty({like.size(0), widths[0] + widths[1] + widths[2]})
      .split_with_sizes(widths, 1);
}

struct CachedKeys {
  at::Tensor k;
  at::Tensor v;
};

at::Tensor attend_with_cache(LocalAttention attention, const Qkv& fresh, CachedKeys& cached,
                             const Parameter* sinks) {
  auto& [k, v] = cached;
  k = k.defined() ? at::cat({k, fresh.k}, 1) : fresh.k;
  v = v.defined() ? at::cat({v, fresh.v}, 1) : fresh.v;
  // The fused kernel gives each query a vector lane, and a single one would leave the rest idle.
  if (fresh.q.size(1) == 1) attention.backend = AttentionBackend::kMath;
  const at::Tensor key_positions = at::arange(k.size(1), attention.query_positions.options());
  return with_sinks(attention.forward({.q = fresh.q, .k = k, .v = v}, key_positions), sinks).out;
}

at::Tensor attend_with_shared_prefixes(LocalAttention attention, const Qkv& inputs,
                                       const SharedPrefixes& shared, const Parameter* sinks) {
  const auto spelled_out = [&](const at::Tensor& x) { return x.index_select(1, shared.sources); };
  const at::Tensor all_places = at::arange(shared.sources.size(0), shared.places.options());
  // A flash kernel would need a call for each gap in the queries, so it gets those spelled out too.
  const bool has_gaps =
      kernels::variant_for(kernels::Operation::kAttention, inputs.q) != kernels::Variant::kGpu;
  attention.query_positions = has_gaps ? shared.places : all_places;
  const Qkv given{has_gaps ? inputs.q : spelled_out(inputs.q), spelled_out(inputs.k),
                  spelled_out(inputs.v)};
  const at::Tensor out = with_sinks(attention.forward(given, all_places), sinks).out;
  return has_gaps ? out : out.index_select(1, device::upload(shared.places, out.device()));
}

}  // namespace

AttentionOutput LocalAttention::forward(const Qkv& inputs, const at::Tensor& key_positions) const {
  const auto kernel = backend == AttentionBackend::kFlash ? kernels::attention_forward
                                                          : kernels::reference::attention_forward;
  const kernels::AttentionMask mask = mask_of(*this, key_positions);
  if (probe != nullptr)
    probe->note_attention_logit(kernels::largest_attention_logit(inputs, mask, groups));
  return kernel(inputs, mask, groups);
}

void LocalAttention::backward(const Qkv& gradients, const at::Tensor& grad_out, const Qkv& inputs,
                              const AttentionOutput& output,
                              const at::Tensor& key_positions) const {
  const auto kernel = backend == AttentionBackend::kFlash ? kernels::attention_backward
                                                          : kernels::reference::attention_backward;
  kernel(gradients, grad_out, inputs, output, mask_of(*this, key_positions), groups);
}

AttentionOutput KeyExchange::forward(const LocalAttention& attention, const Qkv& inputs) const {
  return attention.forward(inputs, attention.query_positions);
}

void KeyExchange::backward(const LocalAttention& attention, const Qkv& gradients,
                           const at::Tensor& grad_out, const Qkv& inputs,
                           const AttentionOutput& output) const {
  attention.backward(gradients, grad_out, inputs, output, attention.query_positions);
}

AttentionCore::AttentionCore(Module& parent, std::string_view name, Heads heads,
                             std::shared_ptr<Rope> rope, AttentionBackend backend)
    : TokenMixer(parent, name),
      heads_(heads),
      rope_(std::move(rope)),
      backend_(backend),
      groups_{.size = heads.query / heads.key_value} {}

Support AttentionCore::support() const {
  Support support = Support::all();
  // The sinks go through ATen's exponentials, whose bits depend on an element's place in a tensor.
  support.bitwise = sinks_ == nullptr;
  return support;
}

int64_t AttentionCore::flops_per_token(int64_t seq_len) const {
  return 12 * heads_.query * heads_.dim * (window_ > 0 ? std::min(window_, seq_len) : seq_len);
}

at::Tensor AttentionCore::forward(Tape& tape, const at::Tensor& q, const at::Tensor& k,
                                  const at::Tensor& v) {
  return tape.apply({this}, {q, k, v}, [&](const Tensors& inputs) { return run(tape, inputs); })[0];
}

LeafResult AttentionCore::run(Tape& tape, const Tensors& inputs) {
  const MicroBatch& batch = tape.batch();
  const int64_t samples = batch.tokens.size(0);
  const at::Tensor angles = rope_->angles(batch.positions, inputs[0].device(), batch.sample_length);
  const std::vector<int64_t> widths{inputs[0].size(1), inputs[1].size(1), inputs[2].size(1)};
  const Qkv given = split_heads(inputs, samples, heads_.dim);
  // The values are copied too, so that the fused QKV projection's output can be freed.
  const Qkv rotated = split_heads(empty_side_by_side(inputs[0], widths), samples, heads_.dim);
  kernels::rope(rotated.q, given.q, angles, Rotation::kForward);
  kernels::rope(rotated.k, given.k, angles, Rotation::kForward);
  rotated.v.copy_(given.v);

  const LocalAttention attention{.backend = backend_,
                                 .groups = groups_,
                                 .query_positions = batch.positions,
                                 .documents = batch.documents,
                                 .window = window_,
                                 .probe = tape.probe_for(Probe::Purpose::kStatistics)};
  if (auto* cached = cache_in<CachedKeys>(batch)) {
    const at::Tensor out = attend_with_cache(attention, rotated, *cached, sinks_);
    return {.outputs = {out.view(inputs[0].sizes())}};
  }
  if (batch.shared_prefixes) {
    const at::Tensor out =
        attend_with_shared_prefixes(attention, rotated, *batch.shared_prefixes, sinks_);
    return {.outputs = {out.view(inputs[0].sizes())}};
  }
  const Tensors kept = tape.costly([&] {
    const AttentionOutput computed = with_sinks(keys_->forward(attention, rotated), sinks_);
    return Tensors{computed.out, computed.log_sum_exp};
  });
  const AttentionOutput output{.out = kept[0], .log_sum_exp = kept[1]};

  const auto backward = [this, &tape, attention, rotated, output, angles,
                         widths](const Tensors& grads) {
    Tensors results = empty_side_by_side(grads[0], widths);
    const Qkv gradients = split_heads(results, output.out.size(0), heads_.dim);
    const at::Tensor grad_out = grads[0].contiguous().view(output.out.sizes());
    keys_->backward(attention, gradients, grad_out, rotated, output);
    queue_sink_gradient(tape, sinks_, output, grad_out);
    kernels::rope(gradients.q, gradients.q, angles, Rotation::kBack);
    kernels::rope(gradients.k, gradients.k, angles, Rotation::kBack);
    return results;
  };
  return {
      .outputs = {output.out.view(inputs[0].sizes())}, .backward = backward, .saved = {output.out}};
}

}  // namespace meshtrain::nn
