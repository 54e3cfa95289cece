// FP8 with four bits of exponent and three of mantissa. It reaches 448, and has NaN but no infinity.
#pragma once

#include "common/numbers.h"

namespace moefuse {

constexpr float kGreatestE4m3 = 448;

MOEFUSE_INLINE float decode_e4m3(uint32_t code) {
  // In a float's fields, the bits stand for the value over 2^120, subnormals included.
  const uint32_t sign = (code & 0x80u) << 24, fields = (code & 0x7fu) << 20;
  return fields == 0x7fu << 20 ? bit_cast<float>(0x7fc00000u) : bit_cast<float>(sign | fields) * 0x1p120f;
}

// To the nearest, ties to even. What is out of range becomes NaN.
MOEFUSE_INLINE uint8_t encode_e4m3(float value) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80u, bits = bit_cast<uint32_t>(value) & 0x7fffffffu;
  const float magnitude = bit_cast<float>(bits);
  if (!(magnitude <= 464)) return 0x7f;
  // A float near 2^14 has the spacing of the subnormals: the adder rounds.
  if (magnitude < 0x1p-6f) return sign | (bit_cast<uint32_t>(magnitude + 0x1p14f) - bit_cast<uint32_t>(0x1p14f));
  return sign | (bits - (120u << 23) + 0x7ffffu + (bits >> 20 & 1)) >> 20;
}

}  // namespace moefuse
