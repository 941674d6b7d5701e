#pragma once

#include "kernels/gpu/row_kernels.h"

// The kernels around Gated DeltaNet's delta rule: its convolution and its gated norm.
namespace meshtrain::kernels::gpu {

/// A team sums the terms of this many rows into its own part of a weight's gradient, since atomic
/// adds would be nondeterministic.
constexpr int64_t kRowsInPart = 32;

MESHTRAIN_HOST_DEVICE float silu_value(float x) { return x * sigmoid(x); }
MESHTRAIN_HOST_DEVICE float silu_derivative(float x) {
  const float share = sigmoid(x);
  return share * (1 + (x * (1 - share)));
}

/// The rows of [batch, seq, channels], each sample after its tail.
struct TailedRows {
  /// A negative token lies in the tail.
  [[nodiscard]] MESHTRAIN_HOST_DEVICE Values at(int64_t sample, int64_t token) const {
    if (token < 0) return tail[((sample + 1) * tail_length) + token];
    return tokens[token].from(sample * sample_stride);
  }

  Matrix tokens;  ///< those of the first sample
  int64_t sample_stride;
  Matrix tail;
  int64_t tail_length;
};

/// The inputs of the causal convolution. Its rows count the tokens through all samples.
struct ConvWindow {
  [[nodiscard]] MESHTRAIN_HOST_DEVICE bool sees(int64_t row, int64_t lag) const {
    return offsets == nullptr || lag <= offsets[row];
  }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE Values input(int64_t row, int64_t lag) const {
    return sees(row, lag) ? x.at(row / seq_len, (row % seq_len) - lag) : Values{};
  }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE Values tap(int64_t lag) const {
    return taps[x.tail_length - lag];
  }

  TailedRows x;
  Matrix taps;
  const int64_t* offsets;  ///< may be null
  int64_t seq_len;
  int64_t width;
};

/// Writes the SiLU of the convolution. In backward it multiplies `out` by the SiLU's slope instead.
struct CausalConv {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    block.each([&](int thread) {
      teams.for_own_packs(
          block.index, thread, in.width, [&](int64_t row, int64_t first, int count) {
            Pack sum{};
            for (int64_t lag = 0; lag <= in.x.tail_length; ++lag) {
              const Pack values = in.input(row, lag).load(first, count);
              const Pack weights = in.tap(lag).load(first, count);
              for_lanes([&](int i) { sum[i] += values[i] * weights[i]; });
            }
            if (is_backward) {
              const Pack grads = out[row].load(first, count);
              for_lanes([&](int i) { sum[i] = grads[i] * silu_derivative(sum[i]); });
            } else {
              for_lanes([&](int i) { sum[i] = silu_value(sum[i]); });
            }
            out[row].store(first, count, sum);
          });
    });
  }

  ConvWindow in;
  Matrix out;
  bool is_backward;
  Teams teams;
};

/// The gradient of the convolution's input and of its tail, from that of its sums.
struct CausalConvInputGradient {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t before = in.x.tail_length;
    block.each([&](int thread) {
      teams.for_own_packs(block.index, thread, in.width,
                          [&](int64_t row, int64_t first, int count) {
                            const int64_t sample = row / (before + in.seq_len);
                            const int64_t token = (row % (before + in.seq_len)) - before;
                            Pack sum{};
                            for (int64_t lag = token < 0 ? -token : 0;
                                 lag <= before && token + lag < in.seq_len; ++lag) {
                              const int64_t reader = (sample * in.seq_len) + token + lag;
                              if (!in.sees(reader, lag)) continue;
                              const Pack grads = grad_sums[reader].load(first, count);
                              const Pack weights = in.tap(lag).load(first, count);
                              for_lanes([&](int i) { sum[i] += grads[i] * weights[i]; });
                            }
                            result.at(sample, token).store(first, count, sum);
                          });
    });
  }

  ConvWindow in;
  Matrix grad_sums;
  TailedRows result;
  Teams teams;  ///< over the tails' rows and the tokens
};

/// The gradient of the convolution's taps, in parts.
struct CausalConvTapGradient {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t taps = in.x.tail_length + 1;
    block.each([&](int thread) {
      teams.for_own_packs(
          block.index, thread, in.width, [&](int64_t part, int64_t first, int count) {
            const int64_t begin = part / taps * kRowsInPart;
            Pack sum{};
            for (int64_t row = begin; row < begin + kRowsInPart && row < rows; ++row) {
              const Pack grads = grad_sums[row].load(first, count);
              const Pack values = in.input(row, taps - 1 - (part % taps)).load(first, count);
              for_lanes([&](int i) { sum[i] += grads[i] * values[i]; });
            }
            parts[part].store(first, count, sum);
          });
    });
  }

  ConvWindow in;
  Matrix grad_sums;
  Matrix parts;  ///< a row for each part and tap
  int64_t rows;
  Teams teams;  ///< over the rows of `parts`
};

/// The inputs of the gated RMSNorm. Its rows count the heads through all tokens.
struct GatedHeads {
  [[nodiscard]] MESHTRAIN_HOST_DEVICE Values head(const Matrix& tokens, int64_t row) const {
    return tokens[row / heads].from(row % heads * width);
  }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE float inverse_rms(float squares) const {
    return squares == INFINITY ? NAN : 1 / sqrtf((squares / static_cast<float>(width)) + eps);
  }

  Matrix x;
  Matrix gate;
  Values weight;
  int64_t heads;
  int64_t width;
  float eps;
};

struct GatedNormForward {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const auto sum_squares = [&](int thread) {
      Sum local{0};
      teams.for_own_packs(block.index, thread, in.width,
                          [&](int64_t row, int64_t first, int count) {
                            const Pack values = in.head(in.x, row).load(first, count);
                            for_lanes([&](int i) { local.value += values[i] * values[i]; });
                          });
      return local;
    };
    block.reduce_in_teams(teams.size, sum_squares, [&](int thread, Sum squares) {
      const float scale = in.inverse_rms(squares.value);
      teams.for_own_packs(
          block.index, thread, in.width, [&](int64_t row, int64_t first, int count) {
            Pack values = in.head(in.x, row).load(first, count);
            const Pack gates = in.head(in.gate, row).load(first, count);
            const Pack weights = in.weight.load(first, count);
            for_lanes([&](int i) { values[i] *= scale * weights[i] * silu_value(gates[i]); });
            in.head(out, row).store(first, count, values);
          });
    });
  }

  GatedHeads in;
  Matrix out;
  Teams teams;
};

/// The gradients of the gated RMSNorm's input and gate.
struct GatedNormBackward {
  struct Sums {
    MESHTRAIN_HOST_DEVICE static Sums merge(Sums a, Sums b) {
      return {.squares = a.squares + b.squares, .along = a.along + b.along};
    }

    float squares;
    float along;
  };

  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    const auto project = [&](int thread) {
      Sums local{};
      teams.for_own_packs(
          block.index, thread, in.width, [&](int64_t row, int64_t first, int count) {
            const Pack values = in.head(in.x, row).load(first, count);
            const Pack gates = in.head(in.gate, row).load(first, count);
            const Pack grads = in.head(grad, row).load(first, count);
            const Pack weights = in.weight.load(first, count);
            for_lanes([&](int i) {
              local.squares += values[i] * values[i];
              local.along += grads[i] * silu_value(gates[i]) * weights[i] * values[i];
            });
          });
      return local;
    };
    block.reduce_in_teams(teams.size, project, [&](int thread, Sums sums) {
      const float scale = in.inverse_rms(sums.squares);
      const float pull = sums.along * scale * scale / static_cast<float>(in.width);
      teams.for_own_packs(
          block.index, thread, in.width, [&](int64_t row, int64_t first, int count) {
            if (first == 0) inverse_rms[row] = scale;
            Pack values = in.head(in.x, row).load(first, count);
            Pack gates = in.head(in.gate, row).load(first, count);
            const Pack grads = in.head(grad, row).load(first, count);
            const Pack weights = in.weight.load(first, count);
            for_lanes([&](int i) {
              const float weighted = grads[i] * weights[i];
              const float gate = gates[i];
              gates[i] = weighted * values[i] * scale * silu_derivative(gate);
              values[i] = ((weighted * silu_value(gate)) - (values[i] * pull)) * scale;
            });
            in.head(grad_x, row).store(first, count, values);
            in.head(grad_gate, row).store(first, count, gates);
          });
    });
  }

  GatedHeads in;
  Matrix grad;
  Matrix grad_x;
  Matrix grad_gate;
  float* inverse_rms;  ///< written for GatedNormWeightGradient
  Teams teams;
};

/// The gradient of the gated RMSNorm's weight, in parts.
struct GatedNormWeightGradient {
  template <class Block>
  MESHTRAIN_HOST_DEVICE void operator()(const Block& block) const {
    block.each([&](int thread) {
      teams.for_own_packs(
          block.index, thread, in.width, [&](int64_t part, int64_t first, int count) {
            const int64_t begin = part * kRowsInPart;
            Pack sum{};
            for (int64_t row = begin; row < begin + kRowsInPart && row < rows; ++row) {
              const Pack values = in.head(in.x, row).load(first, count);
              const Pack gates = in.head(in.gate, row).load(first, count);
              const Pack grads = in.head(grad, row).load(first, count);
              const float scale = inverse_rms[row];
              for_lanes(
                  [&](int i) { sum[i] += grads[i] * silu_value(gates[i]) * values[i] * scale; });
            }
            parts[part].store(first, count, sum);
          });
    });
  }

  GatedHeads in;
  Matrix grad;
  const float* inverse_rms;
  Matrix parts;
  int64_t rows;
  Teams teams;  ///< over the rows of `parts`
};

}  // namespace meshtrain::kernels::gpu
