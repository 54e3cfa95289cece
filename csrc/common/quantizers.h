// The steps that quantise activations and measure a tensor, described without torch.
#pragma once

#include <cmath>

#include "common/pack.h"

namespace moefuse {

// The greater magnitude, where NaN is greater than all.
MOEFUSE_INLINE float greater_magnitude(float a, float b) {
  const uint32_t first = bit_cast<uint32_t>(a) & 0x7fffffff, second = bit_cast<uint32_t>(b) & 0x7fffffff;
  return bit_cast<float>(first > second ? first : second);
}

// Each row as int8 values and a scale: its greatest magnitude over 127. A row that is not finite shows in its scale.
struct QuantizeRows {
  Floats source;
  int64_t stride;
  int rows, width;
  int8_t* out;  // [rows, width]
  float* scales;

  static constexpr int kMost = 127;

  static MOEFUSE_INLINE int8_t round(float value, float scale) {
#ifdef __CUDA_ARCH__
    const int steps = __float2int_rn(value / scale);  // 0 for NaN
#else
    const float steps = std::isnan(value / scale) ? 0 : std::rint(value / scale);
#endif
    return steps < -kMost ? -kMost : steps > kMost ? kMost : steps;  // The scale may have been rounded down.
  }
};

// What is known of some values' magnitudes.
struct Tally {
  double sum = 0, squares = 0, saturated = 0, flushed = 0, most = 0;

  MOEFUSE_INLINE void add(const Tally& other) {
    sum += other.sum, squares += other.squares, saturated += other.saturated, flushed += other.flushed;
    most = other.most > most || other.most != other.most ? other.most : most;
  }
};

// Divides the values among `parts` tallies.
struct Measure {
  Floats values;
  int64_t count;
  double saturate, flush;
  Tally* tallies;
  int parts;

  MOEFUSE_INLINE Tally tally(double value) const {
    const double size = std::fabs(value);
    return {size, size * size, double(size >= saturate), double(size > 0 && size < flush), size};
  }
};

}  // namespace moefuse
