#include "nn/rope.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "device/transfer.h"

namespace meshtrain::nn {

Rope::Rope(int64_t head_dim, double theta, RopeScaling scaling) {
  for (int64_t i = 0; i < head_dim; i += 2) {
    const double frequency =
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_dim));
    const double turns_in_context =
        frequency * RopeScaling::kOriginalContext / (2 * std::numbers::pi);
    const double unscaled_share =
        std::clamp((turns_in_context - RopeScaling::kLowFrequencyFactor) /
                       (RopeScaling::kHighFrequencyFactor - RopeScaling::kLowFrequencyFactor),
                   0.0, 1.0);
    frequencies_.push_back(
        static_cast<float>(std::lerp(frequency / scaling.factor, frequency, unscaled_share)));
  }
}

at::Tensor Rope::angles(const at::Tensor& positions, c10::Device device) {
  if (device.is_meta()) return positions.new_empty({0}, at::TensorOptions(device));
  if (!positions.is_same(positions_)) {
    // position * frequency is rounded to float32, to match the software that will load the model.
    const at::Tensor frequencies =
        at::from_blob(frequencies_.data(), {std::ssize(frequencies_)}, at::kFloat);
    const at::Tensor radians = positions.to(at::kFloat).outer(frequencies).to(at::kDouble);
    angles_ = device::upload(
        at::stack({radians.cos(), radians.sin()}, -1).flatten(1).to(at::kFloat), device);
    positions_ = positions;
  }
  return angles_;
}

}  // namespace meshtrain::nn
