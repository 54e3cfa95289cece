// A CTA's 128 x 128 values on their way to FP8. Each thread has a patch of 8 x 8.
#pragma once

#include "common/fp8.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda::sm90 {

constexpr int kPatch = 8, kPatches = kFp8Block / kPatch;  // along a side
constexpr int kSquareThreads = kPatches * kPatches;

__device__ __forceinline__ int patch_top() { return threadIdx.x / kPatches * kPatch; }
__device__ __forceinline__ int patch_left() { return threadIdx.x % kPatches * kPatch; }

// The codes of value(0) to value(7).
template <class Value>
__device__ __forceinline__ uint2 encode(Value value) {
  uint32_t words[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(words[i])
        : "f"(value(4 * i)), "f"(value(4 * i + 1)), "f"(value(4 * i + 2)), "f"(value(4 * i + 3)));
  }
  return {words[0], words[1]};
}

// Of the magnitudes, as `magnitude_bits`.
template <class T>
__device__ __forceinline__ uint32_t greatest_of(const Pack<T, kPatch>& pack) {
  if constexpr (sizeof(T) == 2) {
    uint32_t pair = 0;
#pragma unroll
    for (const uint32_t word : pack.word) pair = __vmaxu2(pair, word & 0x7fff7fff);
    return magnitude_bits(widen(T{uint16_t(max(pair >> 16, pair & 0xffff))}));
  } else {
    uint32_t greatest = 0;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) greatest = max(greatest, magnitude_bits(pack[i]));
    return greatest;
  }
}

// Exact for a power of two.
__device__ __forceinline__ float reciprocal(float scale) { return __fdividef(1, scale); }

// Gives each thread its patch of the transposed square. The whole CTA calls this, with a barrier between two calls.
__device__ __forceinline__ void transpose(uint2 (&codes)[kPatch]) {
  __shared__ uint2 square[kFp8Block][kPatches];
  const int down = threadIdx.x / kPatches, across = threadIdx.x % kPatches;
#pragma unroll
  for (int column = 0; column < kPatch; ++column) {
    const auto word = [&](int line) { return column < 4 ? codes[line].x : codes[line].y; };
    const auto two_lines = [&](int line) {
      return __byte_perm(word(line), word(line + 1), column % 4 < 2 ? 0x5140 : 0x7362);
    };
    const auto four_lines = [&](int line) {
      return __byte_perm(two_lines(line), two_lines(line + 2), column % 2 ? 0x7632 : 0x5410);
    };
    square[patch_left() + column][down ^ across] = {four_lines(0), four_lines(4)};
  }
  __syncthreads();
#pragma unroll
  for (int line = 0; line < kPatch; ++line) codes[line] = square[patch_top() + line][down ^ across];
}

// Into the first `lines` lines from `corner` on, and the first `length` bytes of each.
__device__ __forceinline__ void store_square(uint8_t* corner, int64_t stride, int lines, int length,
                                             const uint2 (&codes)[kPatch]) {
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    if (patch_top() + i < lines && patch_left() < length)
      *reinterpret_cast<uint2*>(corner + (patch_top() + i) * stride + patch_left()) = codes[i];
  }
}

}  // namespace moefuse::cuda::sm90
