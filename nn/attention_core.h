#pragma once

#include <cstdint>
#include <memory>

#include "kernels/attention.h"
#include "nn/rope.h"
#include "nn/tape.h"
#include "nn/token_mixer.h"

namespace meshtrain::nn {

enum class AttentionBackend : uint8_t { kFlash, kMath };

/// Attention of this rank's queries over a given set of keys, with no communication.
struct LocalAttention {
  [[nodiscard]] kernels::AttentionOutput forward(const kernels::Qkv& inputs,
                                                 const at::Tensor& key_positions) const;
  void backward(const kernels::Qkv& gradients, const at::Tensor& grad_out,
                const kernels::Qkv& inputs, const kernels::AttentionOutput& output,
                const at::Tensor& key_positions) const;

  AttentionBackend backend;
  kernels::HeadGroups groups;
  at::Tensor query_positions;
  at::Tensor documents;    ///< as in MicroBatch
  int64_t window = 0;      ///< as in AttentionMask
  Probe* probe = nullptr;  ///< if set, forward gives it the largest logit
};

/// Supplies attention with keys and values. This base class uses the rank's own; context
/// parallelism overrides it to fetch those of other ranks.
class KeyExchange {
 public:
  KeyExchange() = default;
  KeyExchange(const KeyExchange&) = delete;
  KeyExchange& operator=(const KeyExchange&) = delete;
  virtual ~KeyExchange() = default;

  [[nodiscard]] virtual kernels::AttentionOutput forward(const LocalAttention& attention,
                                                         const kernels::Qkv& inputs) const;
  virtual void backward(const LocalAttention& attention, const kernels::Qkv& gradients,
                        const at::Tensor& grad_out, const kernels::Qkv& inputs,
                        const kernels::AttentionOutput& output) const;
};

/// RoPE followed by causal grouped-query attention. Its only parameters are the sinks.
class AttentionCore final : public TokenMixer {
 public:
  /// The numbers of query and key-value heads, and the head dimension.
  struct Heads {
    int64_t query;
    int64_t key_value;
    int64_t dim;
  };

  AttentionCore(Module& parent, std::string_view name, Heads heads, std::shared_ptr<Rope> rope,
                AttentionBackend backend);

  /// Limits each query to the latest `positions`, its own included. 0 is no limit.
  void set_sliding_window(int64_t positions) { window_ = positions; }
  [[nodiscard]] int64_t sliding_window() const { return window_; }
  /// Gives each query head a learned logit, which joins its softmax and adds nothing to its output.
  /// Call it before the plan is applied.
  void add_sinks() { sinks_ = &add_parameter("sinks", {heads_.query}, Init::zeros()); }

  /// Each is [tokens, heads * head_dim], and so is the result.
  at::Tensor forward(Tape& tape, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v);

  [[nodiscard]] Support support() const override;
  /// Returns the full layer's heads, before tensor parallelism shards them.
  [[nodiscard]] const Heads& heads() const { return heads_; }
  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const;
  /// This rank's queries start at `head`, and its keys at the group that `head` is in.
  void set_first_head(int64_t head) { groups_.first = head % groups_.size; }
  void set_key_exchange(std::shared_ptr<const KeyExchange> keys) { keys_ = std::move(keys); }

 private:
  LeafResult run(Tape& tape, const Tensors& inputs);

  Heads heads_;
  std::shared_ptr<Rope> rope_;
  AttentionBackend backend_;
  kernels::HeadGroups groups_;
  int64_t window_ = 0;
  Parameter* sinks_ = nullptr;
  std::shared_ptr<const KeyExchange> keys_ = std::make_shared<KeyExchange>();
};

}  // namespace meshtrain::nn
