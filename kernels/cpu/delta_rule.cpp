// The chunked gated delta rule (Yang et al. 2024, 2025). With the state S before a chunk, and a
// token in each row of Q, K and V:
//
//   between[i][j] = decay[j + 1] ... decay[i]       for j <= i, and 0 above the diagonal
//   from_start[i] = decay[0] ... decay[i];          to_end = the last row of between
//   system        = beta (K K^T * between)          below the diagonal
//   errors        = V - from_start K S
//   updates       = (I + system)^-1 (beta errors)
//   out           = from_start Q S + (Q K^T * between) updates
//   S             = from_start[last] S + K^T (to_end updates)
//
// Decays are only ever multiplied, never divided, so none is too strong, and a decay of 0 cuts off
// all that came before it exactly. A thread takes one head of keys of one sample, with the value
// heads that share it, and computes in float32.

#include "kernels/delta_rule.h"

#include <array>
#include <cmath>

#include "device/threads.h"
#include "kernels/cpu/each_target.h"
// The line above must come first.
#include "kernels/cpu/dense-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshtrain::kernels::cpu::HWY_NAMESPACE {
namespace {

using dense::Matrix;
using PerToken = std::array<float, kDeltaChunk>;

/// Reads `count` rows of `width` values, and pads them with zeros.
template <class T>
HWY_NOINLINE void read_padded(const Matrix& to, const Rows<T>& from, int64_t count, int64_t width) {
  const Window<T> window{.values = from, .rows = count, .width = width};
  for (int64_t row = 0; row < to.rows; ++row) {
    window.prefetch(row + 8);
    for (int64_t i = 0; i < to.columns; i += kLanes) store(window.at(row, i), to[row] + i);
  }
}

template <class T>
HWY_NOINLINE void write_unpadded(const Rows<T>& to, const Matrix& from, int64_t count,
                                 int64_t width) {
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t i = 0; i < width; i += kLanes) store(load(from[row] + i), to[row] + i, width - i);
  }
}

/// The walk through the chunks of one head of keys.
class DeltaScan {
 public:
  /// `task` counts the heads of keys through all samples.
  DeltaScan(const DeltaTokens& inputs, int64_t task)
      : inputs_(&inputs),
        sample_(task / inputs.heads.q.size(2)),
        key_head_(task % inputs.heads.q.size(2)),
        key_dim_(round_up(inputs.heads.q.size(3), dense::kDenseBlock)),
        value_dim_(round_up(inputs.heads.v.size(3), dense::kDenseBlock)),
        query_length_(1 / std::sqrt(static_cast<float>(inputs.heads.q.size(3)))) {}

  /// Goes through the chunks in order, and takes `state` past them.
  void run_forward(const at::Tensor& out, const at::Tensor& state, const at::Tensor& chunk_states) {
    const std::vector<Matrix> states = read_states(state);
    const size_t kept = scratch_.size();
    for (int64_t chunk = 0; chunk * kDeltaChunk < inputs_->length(); ++chunk) {
      next_scratch_ = kept;
      start_chunk(chunk);
      const size_t shared = next_scratch_;
      for (int64_t member = 0; member < inputs_->group(); ++member) {
        next_scratch_ = shared;
        start_head(member);
        if (chunk_states.defined()) write_state(state_in(chunk_states, chunk), states[member]);
        head_forward(out, states[member]);
      }
    }
    write_states(state, states);
  }

  /// Goes through the chunks in reverse, and takes `grad_state` back before them.
  void run_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                    const at::Tensor& grad_out, const at::Tensor& chunk_states) {
    const std::vector<Matrix> grad_states = read_states(grad_state);
    const size_t kept = scratch_.size();
    for (int64_t chunk = chunk_states.size(0) - 1; chunk >= 0; --chunk) {
      next_scratch_ = kept;
      start_chunk(chunk);
      const KeyGradients sums{.q = zeros(rows_, key_dim_),
                              .k = zeros(rows_, key_dim_),
                              .qk = zeros(rows_, rows_),
                              .kk = zeros(rows_, rows_)};
      const size_t shared = next_scratch_;
      for (int64_t member = 0; member < inputs_->group(); ++member) {
        next_scratch_ = shared;
        start_head(member);
        head_backward(gradients, sums, grad_states[member], read(grad_out, head_),
                      read_state(state_in(chunk_states, chunk)));
      }
      write_key_gradients(gradients.heads, sums);
    }
    write_states(grad_state, grad_states);
  }

 private:
  /// The gradients of Q, K, Q K^T and K K^T, summed over the value heads.
  struct KeyGradients {
    Matrix q, k, qk, kk;
  };
  /// What the decays' gradients are summed from.
  struct DecayTerms {
    Matrix pairs;           ///< each entry of `between` times its gradient
    PerToken from_start{};  ///< likewise
    PerToken to_end{};      ///< likewise
  };

  // Scratch memory

  /// Returns an uninitialised matrix. Every chunk asks for the same ones in the same order, so only
  /// the first ones allocate.
  HWY_NOINLINE Matrix take(int64_t rows, int64_t columns) {
    if (next_scratch_ == scratch_.size()) scratch_.emplace_back();
    at::Tensor& memory = scratch_[next_scratch_++];
    if (!memory.defined() || memory.numel() < rows * columns)
      memory = inputs_->gates.decay.new_empty({rows * columns});
    return {.data = memory.data_ptr<float>(), .rows = rows, .columns = columns};
  }
  Matrix zeros(int64_t rows, int64_t columns) {
    const Matrix matrix = take(rows, columns);
    matrix.zero();
    return matrix;
  }
  Matrix times(const Matrix& a, const Matrix& b) {
    const Matrix out = take(a.rows, b.columns);
    dense::product(out, a.plain(), b, Write::kOverwrite);
    return out;
  }
  Matrix transpose_of(const Matrix& matrix) {
    return dense::transpose_into(take(matrix.columns, matrix.rows).data, matrix);
  }

  // Reading and writing tensors

  /// Reads the chunk's tokens of one head of [batch, seq, heads, width].
  HWY_NOINLINE Matrix read(const at::Tensor& tensor, int64_t head) {
    const int64_t width = tensor.size(3);
    const Matrix to = take(rows_, round_up(width, dense::kDenseBlock));
    if (tensor.scalar_type() == at::kFloat) {
      read_padded(to, head_rows<float>(tensor, sample_, head).from(first_), count_, width);
    } else {
      read_padded(to, head_rows<Bfloat16>(tensor, sample_, head).from(first_), count_, width);
    }
    return to;
  }
  HWY_NOINLINE void write(const at::Tensor& tensor, int64_t head, const Matrix& from) const {
    const int64_t width = tensor.size(3);
    if (tensor.scalar_type() == at::kFloat) {
      write_unpadded(head_rows<float>(tensor, sample_, head).from(first_), from, count_, width);
    } else {
      write_unpadded(head_rows<Bfloat16>(tensor, sample_, head).from(first_), from, count_, width);
    }
  }
  [[nodiscard]] Rows<float> gates_in(const at::Tensor& tensor) const {
    return head_rows<float>(tensor, sample_, head_).from(first_);
  }

  /// Returns the current head's state, in one state for all heads or in a stack of those.
  [[nodiscard]] Rows<float> state_in(const at::Tensor& states, int64_t chunk = 0) const {
    const int64_t head = (((chunk * states.size(-4)) + sample_) * states.size(-3)) + head_;
    return Rows<float>(states.data_ptr<float>(), states.size(-1)).from(head * states.size(-2));
  }
  Matrix read_state(const Rows<float>& from) {
    const Matrix state = take(key_dim_, value_dim_);
    read_padded(state, from, inputs_->heads.k.size(3), inputs_->heads.v.size(3));
    return state;
  }
  void write_state(const Rows<float>& to, const Matrix& state) const {
    write_unpadded(to, state, inputs_->heads.k.size(3), inputs_->heads.v.size(3));
  }
  std::vector<Matrix> read_states(const at::Tensor& from) {
    std::vector<Matrix> states(inputs_->group());
    head_ = key_head_ * inputs_->group();
    for (Matrix& state : states) {
      state = read_state(state_in(from));
      ++head_;
    }
    return states;
  }
  void write_states(const at::Tensor& to, const std::vector<Matrix>& states) {
    head_ = key_head_ * inputs_->group();
    for (const Matrix& state : states) {
      write_state(state_in(to), state);
      ++head_;
    }
  }

  // Forward

  /// Scales each row to that length, and returns the factors.
  static HWY_NOINLINE PerToken scale_to(float length, const Matrix& rows) {
    PerToken factors{};
    for (int64_t i = 0; i < rows.rows; ++i)
      factors[i] = length / std::sqrt(dense::dot(rows[i], rows[i], rows.columns) + kDeltaNormEps);
    dense::scale_rows(rows, factors.data());
    return factors;
  }

  HWY_NOINLINE void start_chunk(int64_t chunk) {
    first_ = chunk * kDeltaChunk;
    count_ = std::min(kDeltaChunk, inputs_->length() - first_);
    rows_ = round_up(count_, dense::kDenseBlock);
    q_ = read(inputs_->heads.q, key_head_);
    k_ = read(inputs_->heads.k, key_head_);
    q_factors_ = scale_to(query_length_, q_);
    k_factors_ = scale_to(1, k_);
    const Matrix keys_by_column = transpose_of(k_);
    qk_ = times(q_, keys_by_column);
    kk_ = times(k_, keys_by_column);
    for (int64_t i = 0; i < rows_; ++i) kk_[i][i] = 0;
  }

  /// A token of the padding decays nothing and writes nothing.
  HWY_NOINLINE void start_head(int64_t member) {
    head_ = (key_head_ * inputs_->group()) + member;
    between_ = zeros(rows_, rows_);
    scores_ = take(rows_, rows_);
    negated_system_ = take(rows_, rows_);
    const Rows<float> decays = gates_in(inputs_->gates.decay);
    const Rows<float> betas = gates_in(inputs_->gates.beta);
    float so_far = 1;
    for (int64_t i = 0; i < rows_; ++i) {
      const float decay = i < count_ ? *decays[i] : 1;
      beta_[i] = i < count_ ? *betas[i] : 0;
      from_start_[i] = so_far *= decay;
      if (i > 0) dense::scale(between_[i], decay, between_[i - 1], rows_);
      between_[i][i] = 1;
    }
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t j = 0; j < rows_; j += kLanes) {
        const Vec between = load(between_[i] + j);
        store(hn::Mul(between, load(qk_[i] + j)), scores_[i] + j);
        store(hn::Mul(hn::Mul(between, splat(-beta_[i])), load(kk_[i] + j)),
              negated_system_[i] + j);
      }
    }
  }
  [[nodiscard]] const float* to_end() const { return between_[rows_ - 1]; }
  [[nodiscard]] float whole_decay() const { return from_start_[rows_ - 1]; }

  HWY_NOINLINE void find_updates(const Matrix& state) {
    recalled_ = times(k_, state);
    errors_ = read(inputs_->heads.v, head_);
    updates_ = take(rows_, value_dim_);
    for (int64_t i = 0; i < rows_; ++i) {
      dense::add_scaled(errors_[i], -from_start_[i], recalled_[i], value_dim_);
      dense::scale(updates_[i], beta_[i], errors_[i], value_dim_);
    }
    dense::solve_lower(updates_, negated_system_);
  }

  void head_forward(const at::Tensor& out, const Matrix& state) {
    find_updates(state);
    const Matrix result = times(q_, state);
    dense::scale_rows(result, from_start_.data());
    dense::add_lower_product(result, scores_, updates_);
    write(out, head_, result);
    dense::scale_rows(updates_, to_end());
    dense::scale(state.data, whole_decay(), state.data, state.size());
    dense::product(state, k_.transposed(), updates_, Write::kAccumulate);
  }

  // Backward

  void head_backward(const DeltaTokens& gradients, const KeyGradients& sums,
                     const Matrix& grad_state, const Matrix& grad_out, const Matrix& state) {
    find_updates(state);
    DecayTerms terms{};
    // This is the updates' gradient, and after the solve that of `beta errors`.
    const Matrix solved = times(k_, grad_state);
    dense::scale_rows(solved, to_end());
    for (int64_t i = 0; i < rows_; ++i)
      terms.to_end[i] = dense::dot(solved[i], updates_[i], value_dim_);
    dense::add_upper_product(solved, scores_, grad_out);
    dense::solve_upper(solved, negated_system_);
    terms.pairs = pairs_backward(gradients.gates.beta, sums, solved, grad_out);

    // From here `solved` is the gradient of V, and then that of K S. `grad_out` is that of Q S.
    dense::scale_rows(solved, beta_.data());
    write(gradients.heads.v, head_, solved);
    for (int64_t i = 0; i < rows_; ++i)
      dense::scale(solved[i], -from_start_[i], solved[i], value_dim_);
    dense::scale_rows(grad_out, from_start_.data());
    const Matrix state_by_column = transpose_of(state);
    const Matrix grad_q = times(grad_out, state_by_column);
    dense::add_scaled(sums.q.data, 1, grad_q.data, grad_q.size());
    dense::product(sums.k, solved.plain(), state_by_column, Write::kAccumulate);
    dense::scale_rows(updates_, to_end());
    dense::product(sums.k, updates_.plain(),
                   dense::transpose_into(state_by_column.data, grad_state), Write::kAccumulate);
    for (int64_t i = 0; i < rows_; ++i) {
      terms.from_start[i] =
          dense::dot(grad_q[i], q_[i], key_dim_) + dense::dot(solved[i], recalled_[i], value_dim_);
    }

    dense::scale(grad_state.data, whole_decay(), grad_state.data, grad_state.size());
    for (int64_t i = 0; i < key_dim_; ++i)
      terms.from_start[rows_ - 1] += dense::dot(grad_state[i], state[i], value_dim_);
    dense::product(grad_state, q_.transposed(), grad_out, Write::kAccumulate);
    dense::product(grad_state, k_.transposed(), solved, Write::kAccumulate);
    write_decay_gradients(gradients.gates.decay, terms);
  }

  /// Differentiates the scores and the system. It writes beta's gradient, adds to those of Q K^T
  /// and K K^T, and returns `DecayTerms::pairs`.
  HWY_NOINLINE Matrix pairs_backward(const at::Tensor& grad_beta, const KeyGradients& sums,
                                     const Matrix& solved, const Matrix& grad_out) {
    const Matrix updates_by_column = transpose_of(updates_);
    const Matrix pairs = times(grad_out, updates_by_column);  // at first the scores' gradient
    const Matrix grad_negated = times(solved, updates_by_column);
    for (int64_t i = 0; i < rows_; ++i) grad_negated[i][i] = 0;
    const Rows<float> grad_betas = gates_in(grad_beta);
    for (int64_t i = 0; i < count_; ++i) {
      Vec by_system = splat(0);
      for (int64_t j = 0; j < rows_; j += kLanes) {
        const Vec between = load(between_[i] + j);
        const Vec grad_qk = hn::Mul(load(pairs[i] + j), between);
        const Vec decayed = hn::Mul(load(grad_negated[i] + j), between);
        const Vec grad_kk = hn::Mul(decayed, splat(-beta_[i]));
        const Vec kk = load(kk_[i] + j);
        by_system = hn::MulAdd(decayed, kk, by_system);
        store(hn::Add(load(sums.qk[i] + j), grad_qk), sums.qk[i] + j);
        store(hn::Add(load(sums.kk[i] + j), grad_kk), sums.kk[i] + j);
        store(hn::MulAdd(grad_qk, load(qk_[i] + j), hn::Mul(grad_kk, kk)), pairs[i] + j);
      }
      *grad_betas[i] = dense::dot(solved[i], errors_[i], value_dim_) - sum_of_lanes(by_system);
    }
    return pairs;
  }

  /// The gradient of a decay's logarithm is the sum of the terms that have the decay as a factor.
  /// No term is added and taken away again, so the sum for a strong decay is not lost in rounding.
  HWY_NOINLINE void write_decay_gradients(const at::Tensor& grad_decay, DecayTerms& terms) const {
    const Rows<float> results = gates_in(grad_decay);
    PerToken& by_source = terms.to_end;
    PerToken ones{};
    ones.fill(1);
    float from_state = 0;
    for (int64_t t = rows_ - 1; t >= 0; --t) {
      from_state += terms.from_start[t];
      dense::add_scaled(by_source.data(), 1, terms.pairs[t], rows_);
      by_source[t] = 0;
      if (t < count_) *results[t] = from_state + dense::dot(by_source.data(), ones.data(), rows_);
    }
  }

  /// Takes the gradient of rows that `scale_to` has scaled back to that of the given ones.
  static HWY_NOINLINE void unscale(const Matrix& grad, const Matrix& scaled, float length,
                                   const PerToken& factors) {
    for (int64_t i = 0; i < grad.rows; ++i) {
      const float along = dense::dot(grad[i], scaled[i], grad.columns) / (length * length);
      dense::add_scaled(grad[i], -along, scaled[i], grad.columns);
    }
    dense::scale_rows(grad, factors.data());
  }

  void write_key_gradients(const Qkv& gradients, const KeyGradients& sums) const {
    dense::add_lower_product(sums.q, sums.qk, k_);
    dense::add_upper_product(sums.k, sums.qk, q_);
    dense::add_lower_product(sums.k, sums.kk, k_);
    dense::add_upper_product(sums.k, sums.kk, k_);
    unscale(sums.q, q_, query_length_, q_factors_);
    unscale(sums.k, k_, 1, k_factors_);
    write(gradients.q, key_head_, sums.q);
    write(gradients.k, key_head_, sums.k);
  }

  const DeltaTokens* inputs_;
  int64_t sample_;
  int64_t key_head_;
  int64_t key_dim_;    ///< padded
  int64_t value_dim_;  ///< padded
  float query_length_;
  std::vector<at::Tensor> scratch_;
  size_t next_scratch_ = 0;

  // These describe the current chunk.
  int64_t first_ = 0;
  int64_t count_ = 0;
  int64_t rows_ = 0;  ///< `count_`, padded
  Matrix q_{}, k_{}, qk_{};
  Matrix kk_{};  ///< without its diagonal
  PerToken q_factors_{}, k_factors_{};

  // These describe the current value head in that chunk.
  int64_t head_ = 0;
  PerToken beta_{}, from_start_{};
  Matrix between_{}, scores_{}, negated_system_{};
  Matrix recalled_{};  ///< K S
  Matrix errors_{}, updates_{};
};

[[maybe_unused]] void scan_forward(const at::Tensor& out, const at::Tensor& state,
                                   const at::Tensor& chunk_states, const DeltaTokens& inputs,
                                   int64_t task) {
  DeltaScan(inputs, task).run_forward(out, state, chunk_states);
}

[[maybe_unused]] void scan_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                                    const at::Tensor& grad_out, const at::Tensor& chunk_states,
                                    const DeltaTokens& inputs, int64_t task) {
  DeltaScan(inputs, task).run_backward(gradients, grad_state, grad_out, chunk_states);
}

// One instance serves both dtypes, and the targets that differ only in bfloat16 share it.
auto pick_scan_forward() { return for_float32::scan_forward; }
auto pick_scan_backward() { return for_float32::scan_backward; }

}  // namespace
}  // namespace meshtrain::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshtrain::kernels::cpu {

HWY_EXPORT(pick_scan_forward);
HWY_EXPORT(pick_scan_backward);

at::Tensor delta_rule_forward(const at::Tensor& out, const at::Tensor& state,
                              const DeltaTokens& inputs, bool keeps_states) {
  inputs.check(state);
  check_alike(inputs.heads.v, {out});
  at::Tensor chunk_states = shapes::delta_rule_forward(out, state, inputs, keeps_states);
  const auto scan = HWY_DYNAMIC_DISPATCH(pick_scan_forward)();
  device::parallel_for(out.size(0) * inputs.heads.k.size(2), 1, [&](int64_t task, int64_t /*end*/) {
    scan(out, state, chunk_states, inputs, task);
  });
  return chunk_states;
}

void delta_rule_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                         const at::Tensor& grad_out, const DeltaTokens& inputs,
                         const at::Tensor& chunk_states) {
  inputs.check(grad_state);
  gradients.check(grad_state);
  check_alike(inputs.heads.v, {grad_out, gradients.heads.v});
  check_alike(inputs.heads.k, {gradients.heads.k});
  TORCH_CHECK(chunk_states.is_contiguous() && chunk_states.sizes().slice(1) == grad_state.sizes() &&
              chunk_states.size(0) == ceil_div(inputs.length(), kDeltaChunk));
  const auto scan = HWY_DYNAMIC_DISPATCH(pick_scan_backward)();
  device::parallel_for(grad_out.size(0) * inputs.heads.k.size(2), 1,
                       [&](int64_t task, int64_t /*end*/) {
                         scan(gradients, grad_state, grad_out, chunk_states, inputs, task);
                       });
}

}  // namespace meshtrain::kernels::cpu
#endif
