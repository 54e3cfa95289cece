// From integer weights to what the tensor cores take, a register at a time.
#pragma once

#include "cuda/launch.cuh"

namespace moefuse::cuda {

#if __CUDA_ARCH__ >= 900
constexpr bool kSubtractsBFloat16 = true;
#else
constexpr bool kSubtractsBFloat16 = false;
#endif

// (word & mask) ^ flip. The compiler would spend an instruction on each constant.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
}

// What `dequantize` wants its scale multiplied by. In fp16, the step between small weights would be subnormal.
template <class T, int kBits>
constexpr float kScaleBoost = std::is_same_v<T, Float16> ? 1 << (kBits - 1) : 1;

// The integers in the low bits of a word's halves, times a scale plus `shift`, as a pair of T. An integer that is put
// into the last bits of a power of two adds to it exactly.
template <class T, int kBits>
__device__ __forceinline__ uint32_t dequantize(uint32_t word, uint32_t scale, uint32_t shift) {
  constexpr bool kBFloat = std::is_same_v<T, BFloat16>;
  constexpr uint32_t kPower = kBFloat ? 0x43004300 : 0x64006400;  // 128 or 1024
  constexpr uint32_t kSign = 0x00010001 << (kBits - 1), kAll = 2 * kSign - 0x00010001;
  uint32_t biased = mask_and_flip(word, kAll, kPower | kSign), bias = kPower | kSign;
  if constexpr (kBFloat && kBits == 8) {  // There is room for seven bits. The sign makes the bias 256 instead of 128.
    biased = mask_and_flip(word, kAll ^ kSign, kPower);
    bias = mask_and_flip(word, kSign, kPower);
  }
  if constexpr (kBFloat && !kSubtractsBFloat16) {
    asm("fma.rn.bf16x2 %0, %2, %5, %1; fma.rn.bf16x2 %0, %0, %3, %4;"
        : "=&r"(word)
        : "r"(biased), "r"(bias), "r"(scale), "r"(shift), "r"(0xbf80bf80));  // -1
  } else if constexpr (kBFloat) {
    asm("sub.bf16x2 %0, %1, %2; fma.rn.bf16x2 %0, %0, %3, %4;"
        : "=&r"(word)
        : "r"(biased), "r"(bias), "r"(scale), "r"(shift));
  } else {
    constexpr uint32_t kLess = (kBits - 1) * 0x04000400;  // off both exponents
    asm("fma.rn.f16x2 %0, %1, %5, %2; fma.rn.f16x2 %0, %0, %3, %4;"
        : "=&r"(word)
        : "r"(biased), "r"((bias - kLess) | 0x80008000), "r"(scale), "r"(shift), "r"(0x3c003c00 - kLess));
  }
  return word;
}

// What 1 in an integer sum is worth: an int4 weight becomes the high half of a byte, which is 16 times its value.
__device__ constexpr float integer_unit(int bits) { return bits == 4 ? 1.f / 16 : 1.f; }

}  // namespace moefuse::cuda
