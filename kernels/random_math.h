#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/host_device.h"

// Free of branches, so that loops over them vectorise, and of library functions, so that every
// processor gives the same bits.
namespace meshtrain::kernels {

/// The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011).
MESHTRAIN_HOST_DEVICE uint32_t threefry(uint64_t key, uint64_t counter) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto key_low = static_cast<uint32_t>(key);
  const auto key_high = static_cast<uint32_t>(key >> 32);
  const uint32_t keys[] = {key_low, key_high, key_low ^ key_high ^ 0x1BD11BDAU};
  uint32_t left = static_cast<uint32_t>(counter) + keys[0];
  uint32_t right = static_cast<uint32_t>(counter >> 32) + keys[1];
  MESHTRAIN_UNROLL
  for (uint32_t round = 1; round <= 20; ++round) {
    const int rotation = kRotations[(round - 1) % 8];
    left += right;
    right = ((right << rotation) | (right >> (32 - rotation))) ^ left;
    if (round % 4 == 0) {
      left += keys[round / 4 % 3];
      right += keys[((round / 4) + 1) % 3] + (round / 4);
    }
  }
  return left;
}

/// One of 2^24 evenly spaced values strictly between -1 and 1.
MESHTRAIN_HOST_DEVICE float symmetric_uniform(uint64_t key, uint64_t index) {
  const auto odd = static_cast<int32_t>((threefry(key, index) >> 7) | 1U);
  return static_cast<float>(odd - (1 << 24)) * 0x1p-24F;
}

/// Returns -log(x) for `x` in (0, 1].
MESHTRAIN_HOST_DEVICE float minus_log(float x) {
  const auto bits = std::bit_cast<int32_t>(x);
  const int32_t exponent = (bits - std::bit_cast<int32_t>(0.70710678F)) >> 23;
  const auto mantissa = std::bit_cast<float>(bits - (exponent * (1 << 23)));
  const float z = (1 - mantissa) / (1 + mantissa);
  const float z2 = z * z;
  const float series = 2 + (z2 * (2.0F / 3 + (z2 * (2.0F / 5 + (z2 * (2.0F / 7))))));
  return (z * series) - (static_cast<float>(exponent) * std::numbers::ln2_v<float>);
}

/// sqrt(2) erfinv(x) within 1e-5 of its value, for the values of `symmetric_uniform`.
MESHTRAIN_HOST_DEVICE float normal_quantile(float x) {
  // A least-squares fit of the quantile over x, against sqrt(-log(1 - x^2)) mapped from [0, 4].
  constexpr float kFit[] = {0.0653493684F, -0.0345820343F, -0.272076366F, 0.16100803F,
                            0.489813718F,  -0.358867522F,  -0.497617443F, 0.537345425F,
                            0.288581286F,  -0.799916409F,  0.639046557F,  2.58348913F,
                            2.62870254F};
  const float t = (sqrtf(fabsf(minus_log((1 - x) * (1 + x)))) * 0.5F) - 1;
  float ratio = 0;
  MESHTRAIN_UNROLL
  for (const float coefficient : kFit) ratio = (ratio * t) + coefficient;
  return ratio * x;
}

}  // namespace meshtrain::kernels
