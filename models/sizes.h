#pragma once

#include <cstdint>

#include "io/settings.h"

namespace meshtrain::models {

/// The `[model]` keys of the same names, resolved.
struct ModelSizes {
  int64_t dim = 0;
  int64_t n_layers = 0;
  int64_t n_heads = 0;
  int64_t n_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t ffn_hidden_dim = 0;
  int64_t vocab_size = 0;
  double rope_theta = 10000;
  double rope_scaling = 1;
  double norm_eps = 1e-5;
  bool tie_embeddings = false;
  io::Settings own;  ///< the values of the family's own keys

  bool operator==(const ModelSizes&) const = default;
};

}  // namespace meshtrain::models

/// Calls `SIZE(name)` for each field but `own`.
#define MESHTRAIN_MODEL_SIZES(SIZE) \
  SIZE(dim)                         \
  SIZE(n_layers)                    \
  SIZE(n_heads)                     \
  SIZE(n_kv_heads)                  \
  SIZE(head_dim)                    \
  SIZE(ffn_hidden_dim)              \
  SIZE(vocab_size)                  \
  SIZE(rope_theta)                  \
  SIZE(rope_scaling)                \
  SIZE(norm_eps)                    \
  SIZE(tie_embeddings)
