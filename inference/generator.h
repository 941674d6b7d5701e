#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "job/stored_weights.h"
#include "nn/model.h"

namespace meshtrain::inference {

/// Runs a stored model on one growing sequence, in one process and in float32. A model that
/// supports no cache runs on the full sequence each time.
class Generator {
 public:
  explicit Generator(const job::StoredWeights& weights);

  /// Appends the ids, and returns the logits that follow each, as [ids, vocabulary].
  at::Tensor feed(const std::vector<int>& ids);

 private:
  std::unique_ptr<nn::Model> model_;
  bool is_cached_;
  /// LongRoPE rotates all keys differently in a sequence of more tokens than this, if it is not 0.
  int64_t longest_short_sequence_;
  nn::GenerationCache cache_;
  std::vector<int> ids_;
};

/// How the next token is drawn: by temperature and nucleus sampling (Holtzman et al. 2020).
struct Sampling {
  double temperature = 1;  ///< 0 always takes the likeliest token
  double top_p = 1;  ///< draws from the fewest likeliest tokens whose probabilities reach this
};

int sample_token(const at::Tensor& logits, const Sampling& sampling, std::mt19937_64& random);

}  // namespace meshtrain::inference
