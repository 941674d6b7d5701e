#pragma once

#include <cfloat>

#include "kernels/activation.h"
#include "kernels/gpu/block.h"
#include "kernels/random_math.h"

// The kernels in which a block, or a team of its threads, takes one row.
namespace meshtrain::kernels::gpu {

/// Deals rows out to teams of threads. By default a team is the whole block.
struct Teams {
  [[nodiscard]] int64_t blocks() const { return (rows + per_block() - 1) / per_block(); }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE int per_block() const { return kThreads / size; }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE int64_t row_of(int64_t block, int thread) const {
    return (block * per_block()) + (thread / size);
  }
  /// Calls `body(row, first, count)` for this thread's packs, if its team has a row.
  template <class Body>
  MESHTRAIN_HOST_DEVICE void for_own_packs(int64_t block, int thread, int64_t width,
                                           const Body& body) const {
    const int64_t row = row_of(block, thread);
    for_packs(thread % size, 0, row < rows ? width : 0,
              [&](int64_t first, int count) { body(row, first, count); });
  }

  int size = kThreads;  ///< from `team_size_for`
  int64_t rows = INT64_MAX;
};

/// Fused residual add and RMSNorm (Zhang and Sennrich 2019).
struct RmsNormForward {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const auto sum_squares = [&](int thread) {
      Sum local{0};
      teams.for_own_packs(block.index, thread, width, [&](int64_t row, int64_t first, int count) {
        Pack values = x[row].load(first, count);
        if (branch.values) {
          const Pack added = branch[row].load(first, count);
          for_lanes([&](int i) { values[i] = sum.values.rounded(values[i] + added[i]); });
          sum[row].store(first, count, values);
        }
        for_lanes([&](int i) { local.value += values[i] * values[i]; });
      });
      return local;
    };
    block.reduce_in_teams(teams.size, sum_squares, [&](int thread, Sum squares) {
      const float mean_square = squares.value / static_cast<float>(width);
      const float scale = mean_square == INFINITY ? NAN : 1 / sqrtf(mean_square + eps);
      teams.for_own_packs(block.index, thread, width, [&](int64_t row, int64_t first, int count) {
        if (first == 0) inverse_rms[row] = scale;
        Pack values = sum[row].load(first, count);
        const Pack weights = weight.load(first, count);
        for_lanes([&](int i) { values[i] = values[i] * scale * (weights[i] + offset); });
        normed[row].store(first, count, values);
      });
    });
  }

  Matrix x;
  Matrix branch;
  Values weight;
  Matrix sum;  ///< `x` itself without a branch
  Matrix normed;
  float* inverse_rms;
  int64_t width;
  float eps;
  float offset;  ///< is added to each weight
  Teams teams;
};

/// RMSNorm's input gradient, plus the residual stream's gradient.
struct RmsNormBackward {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const auto project = [&](int thread) {
      Sum local{0};
      teams.for_own_packs(block.index, thread, width, [&](int64_t row, int64_t first, int count) {
        const Pack grads = grad_normed[row].load(first, count);
        const Pack weights = weight.load(first, count);
        const Pack values = sum[row].load(first, count);
        for_lanes([&](int i) { local.value += grads[i] * (weights[i] + offset) * values[i]; });
      });
      return local;
    };
    block.reduce_in_teams(teams.size, project, [&](int thread, Sum along) {
      teams.for_own_packs(block.index, thread, width, [&](int64_t row, int64_t first, int count) {
        const float scale = inverse_rms[row];
        const float pull = along.value * scale * scale / static_cast<float>(width);
        const Pack grads = grad_normed[row].load(first, count);
        const Pack weights = weight.load(first, count);
        const Pack values = sum[row].load(first, count);
        Pack total = grad_sum[row].load(first, count);
        for_lanes([&](int i) {
          total[i] += ((grads[i] * (weights[i] + offset)) - (values[i] * pull)) * scale;
        });
        result[row].store(first, count, total);
      });
    });
  }

  Matrix grad_normed;
  Matrix grad_sum;  ///< may have no values
  Matrix sum;
  const float* inverse_rms;
  Values weight;
  Matrix result;
  int64_t width;
  float offset;  ///< is added to each weight
  Teams teams;
};

/// RMSNorm's weight gradient. A team sums `kRows` tokens into its own row of `parts`, since atomic
/// adds would be nondeterministic.
struct RmsNormWeightGradient {
  static constexpr int64_t kRows = 32;

  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    block.each([&](int thread) {
      teams.for_own_packs(block.index, thread, width, [&](int64_t part, int64_t first, int count) {
        const int64_t begin = part * kRows;
        Pack total{};
        for (int64_t row = begin; row < begin + kRows && row < rows; ++row) {
          const Pack grads = grad_normed[row].load(first, count);
          const Pack values = sum[row].load(first, count);
          const float scale = inverse_rms[row];
          for_lanes([&](int i) { total[i] += grads[i] * values[i] * scale; });
        }
        parts[part].store(first, count, total);
      });
    });
  }

  Matrix grad_normed;
  Matrix sum;
  const float* inverse_rms;
  Matrix parts;
  int64_t rows;
  int64_t width;
  Teams teams;  ///< over the rows of `parts`
};

/// Rotary position embedding (Su et al. 2021). A thread block takes all heads of one token.
struct Rope {
  /// [batch, seq, heads, head_dim]
  struct Heads {
    [[nodiscard]] MESHTRAIN_HOST_DEVICE Values of(int64_t sample, int64_t place, int head) const {
      return values.from((sample * strides[0]) + (place * strides[1]) + (head * strides[2]));
    }

    Values values;
    int64_t strides[3];
  };

  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t sample = block.index / seq_len;
    const int64_t place = block.index % seq_len;
    const int packs_per_head = (head_dim + kPackSize - 1) / kPackSize;
    block.each([&](int thread) {
      for (int pack = thread; pack < heads * packs_per_head; pack += kThreads) {
        const int head = pack / packs_per_head;
        const int first = pack % packs_per_head * kPackSize;
        const int count = head_dim - first < kPackSize ? head_dim - first : kPackSize;
        const Pack values = x.of(sample, place, head).load(first, count);
        const Pack turn = angles[place].load(first, count);
        Pack turned{};
        for_lanes([&](int i) {
          const float sine = turn[i | 1] * (i % 2 == 0 ? -direction : direction);
          turned[i] = (values[i] * turn[i & ~1]) + (values[i ^ 1] * sine);
        });
        out.of(sample, place, head).store(first, count, turned);
      }
    });
  }

  Heads out;
  Heads x;
  Matrix angles;
  int64_t seq_len;
  int heads;
  int head_dim;
  float direction;  ///< 1 or -1
};

MESHTRAIN_HOST_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/// The two factors of a gated activation, with their derivatives.
struct GatedFactors {
  MESHTRAIN_HOST_DEVICE GatedFactors(float x, float y, const Activation& activation) : up(y) {
    float z = x;
    float z_slope = 1;
    bool is_clamped = false;
    if (activation.kind == Activation::Kind::kGeglu) {
      z = x * (Activation::kGeluLinear + (Activation::kGeluCubic * x * x));
      z_slope = Activation::kGeluLinear + (3 * Activation::kGeluCubic * x * x);
    } else if (activation.kind == Activation::Kind::kClampedSwiglu) {
      is_clamped = x >= activation.limit;
      if (is_clamped) x = activation.limit;
      z = x * activation.alpha;
      z_slope = activation.alpha;
      up_slope = fabsf(y) >= activation.limit ? 0 : 1;
      up = (up_slope == 0 ? copysignf(activation.limit, y) : y) + 1;
    }
    const float open = sigmoid(z);
    gate = x * open;
    if (activation.kind == Activation::Kind::kSwiglu) {
      gate_slope = open + gate - (gate * open);
    } else if (!is_clamped) {
      gate_slope = open + (gate * (1 - open) * z_slope);
    }
  }

  float gate = 0;
  float gate_slope = 0;
  float up;
  float up_slope = 1;
};

/// A gated activation, times the row's weight if there are any.
struct GatedForward {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    block.each([&](int thread) {
      teams.for_own_packs(block.index, thread, width, [&](int64_t row, int64_t first, int count) {
        const Pack gates = gate[row].load(first, count);
        Pack values = up[row].load(first, count);
        const float weight = weights == nullptr ? 1 : weights[row];
        for_lanes([&](int i) {
          const GatedFactors factors(gates[i], values[i], activation);
          values[i] = factors.up * (factors.gate * weight);
        });
        out[row].store(first, count, values);
      });
    });
  }

  Matrix gate;
  Matrix up;
  const float* weights;
  Matrix out;
  int64_t width;
  Activation activation;
  Teams teams;
};

/// Computes the gradients of a gated activation's inputs in one pass.
struct GatedBackward {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const auto differentiate = [&](int thread) {
      Sum grad_weight{0};
      teams.for_own_packs(block.index, thread, width, [&](int64_t row, int64_t first, int count) {
        const Pack grads = grad[row].load(first, count);
        Pack gates = gate[row].load(first, count);
        Pack ups = up[row].load(first, count);
        const float weight = weights == nullptr ? 1 : weights[row];
        for_lanes([&](int i) {
          const GatedFactors factors(gates[i], ups[i], activation);
          const float incoming = grads[i] * weight;
          grad_weight.value += grads[i] * factors.gate * factors.up;
          gates[i] = factors.gate_slope * factors.up * incoming;
          ups[i] = factors.gate * factors.up_slope * incoming;
        });
        grad_gate[row].store(first, count, gates);
        grad_up[row].store(first, count, ups);
      });
      return grad_weight;
    };
    if (weights == nullptr) {
      block.each(differentiate);
      return;
    }
    block.reduce_in_teams(teams.size, differentiate, [&](int thread, Sum total) {
      const int64_t row = teams.row_of(block.index, thread);
      if (thread % teams.size == 0 && row < teams.rows) grad_weights[row] = total.value;
    });
  }

  Matrix grad;
  Matrix gate;
  Matrix up;
  const float* weights;
  Matrix grad_gate;
  Matrix grad_up;
  float* grad_weights;
  int64_t width;
  Activation activation;
  Teams teams;
};

/// Replaces each logit by `cap * tanh(logit / cap)`.
struct SoftCap {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    block.each([&](int thread) {
      for_packs(thread, 0, width, [&](int64_t first, int count) {
        Pack values = logits[block.index].load(first, count);
        for_lanes([&](int i) { values[i] = cap * tanhf(values[i] / cap); });
        logits[block.index].store(first, count, values);
      });
    });
  }

  Matrix logits;
  int64_t width;
  float cap;
};

/// Computes each row's log-sum-exp and target logit in one pass, by online softmax.
struct CrossEntropyStatistics {
  /// A running max, and the sum of exponentials relative to it.
  struct Part {
    MESHTRAIN_HOST_DEVICE static Part merge(Part a, Part b) {
      const float top = fmaxf(a.largest, b.largest);
      return {top, (a.total * expf(a.largest - top)) + (b.total * expf(b.largest - top))};
    }

    float largest;
    float total;
  };

  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t row = block.index;
    const Part all = block.reduce([&](int thread) {
      Part local{-FLT_MAX, 0};
      for_packs(thread, 0, width, [&](int64_t first, int count) {
        const Pack values = logits[row].load(first, count, -INFINITY);
        float top = local.largest;
        for_lanes([&](int i) { top = fmaxf(top, values[i]); });
        local = {top, local.total * expf(local.largest - top)};
        for_lanes([&](int i) { local.total += expf(values[i] - top); });
      });
      return local;
    });
    block.each([&](int thread) {
      if (thread != 0) return;
      const int64_t column = targets[row] - first_id;
      statistics[2 * row] = all.largest + logf(all.total);
      statistics[(2 * row) + 1] = column >= 0 && column < width ? logits[row].get(column) : 0;
    });
  }

  Matrix logits;
  const int64_t* targets;
  float* statistics;
  int64_t first_id;
  int64_t width;
};

/// Overwrites the logits with their gradient, softmax minus one-hot. A z-loss scales the softmax.
struct CrossEntropyGradient {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t row = block.index;
    const int64_t column = targets[row] - first_id;
    const float shift = log_sum_exp[row].get(0);
    const float factor = shift == INFINITY ? 1 : 1 + (2 * z_loss * shift);
    block.each([&](int thread) {
      for_packs(thread, 0, width, [&](int64_t first, int count) {
        Pack values = logits[row].load(first, count);
        for_lanes([&](int i) {
          const float share = inverse_cap > 0 ? values[i] * inverse_cap : 0;
          values[i] = (factor * expf(values[i] - shift)) - (first + i == column ? 1.0F : 0.0F);
          values[i] *= 1 - (share * share);
        });
        logits[row].store(first, count, values);
      });
    });
  }

  Matrix logits;
  const int64_t* targets;
  Matrix log_sum_exp;
  int64_t first_id;
  int64_t width;
  float z_loss;
  float inverse_cap;  ///< 0 if the logits are not capped
};

/// Fills a matrix with truncated normal values, by the inverse CDF of Threefry's output.
struct FillNormal {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t row_index = first_index + (block.index * row_stride);
    block.each([&](int thread) {
      for_packs(thread, 0, width, [&](int64_t first, int count) {
        Pack values{};
        for_lanes([&](int i) {
          values[i] =
              normal_quantile(symmetric_uniform(key, row_index + first + i) * reach) * deviation;
        });
        out[block.index].store(first, count, values);
      });
    });
  }

  Matrix out;
  int64_t width;
  uint64_t key;
  int64_t first_index;
  int64_t row_stride;
  float reach;
  float deviation;
};

}  // namespace meshtrain::kernels::gpu
