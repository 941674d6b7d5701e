#include "nn/rope.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "device/transfer.h"

namespace meshtrain::nn {
namespace {

/// The share of a pair's frequency that stays as it is. The rest is divided by the factor.
double unscaled_share(const RopeScaling& scaling, double pair, double head_dim, double theta) {
  const double radians_to_turns =
      static_cast<double>(scaling.original_context) / (2 * std::numbers::pi);
  const auto ramp = [](double x, double from, double to) {
    return std::clamp((x - from) / (to - from), 0.0, 1.0);
  };
  if (scaling.type == RopeScaling::Type::kLinear) return 0;
  if (scaling.type == RopeScaling::Type::kLlama3) {
    const double turns = std::pow(theta, -2 * pair / head_dim) * radians_to_turns;
    return ramp(turns, scaling.slow_turns, scaling.fast_turns);
  }
  const auto pair_with = [&](double turns) {
    return head_dim / 2 * std::log(radians_to_turns / turns) / std::log(theta);
  };
  const double fast = pair_with(scaling.fast_turns);
  const double slow = pair_with(scaling.slow_turns);
  // These bounds, and the width of an empty ramp, are those of `transformers`.
  const double first = std::max(scaling.rounds_ramp ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.rounds_ramp ? std::ceil(slow) : slow, head_dim - 1);
  return 1 - ramp(pair, first, first == last ? last + 1e-3 : last);
}

}  // namespace

Rope::Rope(int64_t head_dim, double theta, const RopeScaling& scaling)
    : original_context_(scaling.original_context),
      gains_((head_dim + 1) / 2, scaling.attention_factor) {
  const auto dim = static_cast<double>(head_dim);
  for (int64_t i = 0; i < head_dim; i += 2) {
    const double frequency = std::pow(theta, -static_cast<double>(i) / dim);
    if (scaling.type == RopeScaling::Type::kLongRope) {
      frequencies_.push_back(static_cast<float>(frequency / scaling.short_factors.at(i / 2)));
      long_frequencies_.push_back(static_cast<float>(frequency / scaling.long_factors.at(i / 2)));
      continue;
    }
    const double share = unscaled_share(scaling, static_cast<double>(i) / 2, dim, theta);
    frequencies_.push_back(
        static_cast<float>(std::lerp(frequency / scaling.factor, frequency, share)));
  }
}

Rope Rope::padded(int64_t before, int64_t after, double gain) const {
  const auto pad = [&](auto& pairs, auto filler) {
    pairs.insert(pairs.begin(), before / 2, filler);
    pairs.insert(pairs.end(), after / 2, filler);
  };
  Rope wider = *this;
  wider.positions_.reset();
  pad(wider.frequencies_, 0.0F);
  if (!long_frequencies_.empty()) pad(wider.long_frequencies_, 0.0F);
  pad(wider.gains_, 1.0);
  for (double& of_pair : wider.gains_) of_pair *= gain;
  return wider;
}

at::Tensor Rope::angles(const at::Tensor& positions, c10::Device device, int64_t sample_length) {
  if (device.is_meta()) return positions.new_empty({0}, at::TensorOptions(device));
  const bool is_long =
      !long_frequencies_.empty() &&
      (sample_length > 0 ? sample_length : positions.max().item<int64_t>() + 1) > original_context_;
  // Each step brings the same positions in a new tensor, and the table is costly.
  const bool is_known =
      positions.is_same(positions_) || (positions_.defined() && positions.equal(positions_));
  if (!is_known || is_long != angles_are_long_) {
    angles_are_long_ = is_long;
    std::vector<float>& chosen = is_long ? long_frequencies_ : frequencies_;
    // position * frequency is rounded to float32, to match the software that will load the model.
    const at::Tensor frequencies = at::from_blob(chosen.data(), {std::ssize(chosen)}, at::kFloat);
    const at::Tensor radians = positions.to(at::kFloat).outer(frequencies).to(at::kDouble);
    const at::Tensor gains = at::from_blob(gains_.data(), {std::ssize(gains_), 1}, at::kDouble);
    const at::Tensor table = at::stack({radians.cos(), radians.sin()}, -1).mul_(gains);
    angles_ = device::upload(table.flatten(1).to(at::kFloat), device);
  }
  positions_ = positions;
  return angles_;
}

}  // namespace meshtrain::nn
