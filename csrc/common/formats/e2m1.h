// FP4, the element of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa.
#pragma once

namespace moefuse {

inline float decode_e2m1(int code) {
  constexpr float kMagnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

}  // namespace moefuse
