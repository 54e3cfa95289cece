// The types of scales. Each is a few numbers, so that one decoder without branches reads them all.
#pragma once

#include "common/numbers.h"

namespace moefuse {

struct ScaleType {
  int bytes;
  int shift;           // that brings the exponent, from the top of a word, to a float's
  uint32_t fields;     // what counts after that
  float bias;          // makes up for the shorter exponent
  uint32_t nan;        // If all these bits of the word are set, it is not finite.
  uint32_t least = 0;  // E8M0 has 2^-127 where the others have zero.

  // From the low bits of a word.
  MOEFUSE_INLINE float decode(uint32_t word) const {
    word <<= 32 - 8 * bytes;
    const uint32_t bits = bit_cast<int32_t>(word) >> shift & fields;
    return (word & nan) == nan ? bit_cast<float>(0x7fc00000u) : bit_cast<float>(bits > least ? bits : least) * bias;
  }
};

constexpr ScaleType kE8m0Scales = {1, 1, 0x7f800000, 1, 0xff000000, 0x00400000};
constexpr ScaleType kE4m3Scales = {1, 4, 0x87f00000, 0x1p120f, 0x7f000000};
constexpr ScaleType kFloat16Scales = {2, 3, 0x8fffe000, 0x1p112f, 0x7c000000};
constexpr ScaleType kBFloat16Scales = {2, 0, 0xffff0000, 1, 0x7f800000};
constexpr ScaleType kFloat32Scales = {4, 0, 0xffffffff, 1, 0x7f800000};

}  // namespace moefuse
