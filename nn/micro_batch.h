#pragma once

#include <ATen/core/Tensor.h>

#include <any>
#include <map>
#include <optional>

#include "nn/probe.h"

namespace meshtrain::nn {

class TokenMixer;

/// What each mixer remembers of the sequence that is being generated. Only it reads its entry.
using GenerationCache = std::map<const TokenMixer*, std::any>;

/// A masked target, which adds nothing to the loss. Any negative id means the same.
constexpr int64_t kNoTarget = -1;

/// For one row of sequences in which those with a common prefix hold it once. Attention works on
/// the row spelled out, with the prefix before each.
struct SharedPrefixes {
  at::Tensor sources;  ///< on the device: the token behind each place of the spelled-out row
  at::Tensor places;   ///< on the host: where each token first stands in it
};

/// The input of one forward pass. Its ids are int64. Positions and documents decide which
/// kernels run, so they stay on the host.
struct MicroBatch {
  at::Tensor tokens;   ///< [batch, seq]
  at::Tensor targets;  ///< [batch, seq]; if undefined, the head returns logits instead of a loss
  /// [seq]: each column's place in the sample. Context parallelism leaves gaps.
  at::Tensor positions;
  /// [batch, whole sample], never decreasing. If defined, attention stays inside each document.
  at::Tensor documents;
  GenerationCache* cache = nullptr;
  /// The smallest chunk of tokens for the head. Each chunk reads and writes the whole weight
  /// gradient, so smaller ones would be bound by memory bandwidth.
  int64_t head_chunk = 512;
  /// How many of `targets` are not masked. The trainer counts them on the host.
  int64_t target_count = 0;
  /// float32 [batch * seq]. If defined, the head writes each target's loss to it, and 0 if masked.
  at::Tensor token_losses;
  Probe* probe = nullptr;  ///< for training only
  /// As `token_losses`, for the squared log-sum-exps of the head's z-loss.
  at::Tensor token_z_losses;
  /// The length of the full sample, or 0 if that ends with the last of `positions`.
  int64_t sample_length = 0;

  // The fields below are only for a forward pass without gradients.

  /// If defined, the index of the token that predicts each of `targets`. No other gets logits.
  at::Tensor predictors;
  /// If set, `documents` tells the sequences of the spelled-out row apart.
  std::optional<SharedPrefixes> shared_prefixes;
};

/// From a `MicroBatch::documents`, returns how many tokens of its document come before each token.
at::Tensor offsets_in_documents(const at::Tensor& documents);

}  // namespace meshtrain::nn
