// fp32 products on the tensor cores, which take 11 bits of each factor.
#pragma once

#include <cfloat>

#include "cuda/mma.cuh"

namespace moefuse::cuda::portable {

__device__ __forceinline__ uint32_t to_tf32(uint32_t value) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(value) : "f"(bit_cast<float>(value)));
  return value;
}

// A fragment as the sum of two that the tensor cores can take.
struct Halves {
  uint32_t high[4], low[4];

  template <class Read>
  __device__ __forceinline__ void read(Read read, int fragment) {
    uint32_t values[4];
    read(values, fragment);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = to_tf32(values[i]);
      low[i] = bit_cast<uint32_t>(bit_cast<float>(values[i]) - bit_cast<float>(high[i]));
    }
  }
};

// In TF32, or as accurately as fp32 by three products (3xTF32).
template <bool kIsTf32>
__device__ __forceinline__ void add_product(float (&sums)[4], const Halves& a, const uint32_t* b_high,
                                            const uint32_t* b_low) {
  if constexpr (kIsTf32) {
    multiply_add<float>(sums, a.high, b_high[0], b_high[1]);
  } else {
    float terms[4] = {};  // The tensor cores truncate as they add, so the long sums stay out of them.
    multiply_add<float>(terms, a.low, b_high[0], b_high[1]);
    multiply_add<float>(terms, a.high, b_low[0], b_low[1]);
#pragma unroll
    for (float& term : terms) term = fmaxf(term, -FLT_MAX);  // An infinity's low half is NaN, and must not count.
    multiply_add<float>(terms, a.high, b_high[0], b_high[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += terms[i];
  }
}

// Adds one step of depth to a warp's sums.
template <bool kIsTf32, int kDown, int kAcross, class ReadA, class ReadB>
__device__ __forceinline__ void multiply_fp32(float (&sums)[kDown][kAcross][4], ReadA read_a, ReadB read_b) {
  constexpr int kAtOnce = kIsTf32 ? kDown : 2;  // of A's fragments: as many as there are registers for
#pragma unroll
  for (int first = 0; first < kDown; first += kAtOnce) {
    Halves a[kAtOnce], b;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) a[i].read(read_a, first + i);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      if (j % 2 == 0) b.read(read_b, j / 2);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        add_product<kIsTf32>(sums[first + i][j], a[i], b.high + j % 2 * 2, b.low + j % 2 * 2);
    }
    if (gridDim.y == 2 + first) return;  // Never. A branch keeps ptxas from reading ahead until it spills.
  }
}

}  // namespace moefuse::cuda::portable
