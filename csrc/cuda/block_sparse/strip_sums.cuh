// A warp's sums for one strip of y, and their way there.
#pragma once

#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/kernels.h"

namespace moefuse::cuda::block_sparse {

// Word j of lane t becomes word t of lane j, within each four lanes.
__device__ __forceinline__ void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? got : words[low];
      words[low + distance] = upper ? words[low + distance] : got;
    }
  }
}

__device__ __forceinline__ uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <class T>
struct StripSums {
  static constexpr int kTiles = streamed_samples(sizeof(T)) / 16, kOctets = kStrip / 8;

  float at[kTiles][kOctets][4] = {};

  // `features` is how many y has from the strip's first on.
  __device__ __forceinline__ void finish(float scale, const T* bias, int features) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      Pack<T, 2> pair = {};
      if (bias && 8 * octet < features) pair = load<T, 2>(bias, 8 * octet + lane_index() % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) at[i / 4][octet][i % 4] = at[i / 4][octet][i % 4] * scale + pair[i % 2];
    }
  }

  // `y` points to the first sum's place. 16-bit values change lanes first, so that stores fill whole sectors.
  template <bool kBySamples>
  __device__ __forceinline__ void store(T* y, int64_t stride, int samples, int features) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles * kOctets; ++i) {
        const int row = i / kOctets, octet = i % kOctets, sample = 8 * row + g, feature = 8 * octet + 2 * t;
        const float first = at[row / 2][octet][row % 2 * 2], second = at[row / 2][octet][row % 2 * 2 + 1];
        const bool inside = sample < samples && feature < features;
        if constexpr (kBySamples) {
          store_if(inside, y + sample * stride + feature, Pack<T, 2>{{first, second}});
        } else {
          store_if(inside, y + feature * stride + sample, Pack<T, 1>{{first}});
          store_if(inside, y + (feature + 1) * stride + sample, Pack<T, 1>{{second}});
        }
      }
    } else {
      constexpr int kRuns = kBySamples ? 1 : kTiles / 2;  // of 32 elements, in a line of y
      const int lines = kBySamples ? samples : features, places = kBySamples ? features : samples;
      y += g * stride + 8 * t;
#pragma unroll
      for (int line = 0; line < 2 * kTiles / kRuns; ++line, y += 8 * stride) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          Pack<T, 8> pack;
#pragma unroll
          for (int i = 0; i < 4; ++i)
            pack.word[i] = kBySamples ? word(line, i) : transpose_matrix(word(4 * run + i, line));
          transpose_quad(pack.word);
          store_if(8 * line + g < lines && 32 * run + 8 * t < places, y + 32 * run, pack);
        }
      }
    }
  }

  // This lane's two of the 8 × 8 sums at samples 8 · row and features 8 · octet.
  __device__ __forceinline__ uint32_t word(int row, int octet) const {
    return narrow_pair<T>(at[row / 2][octet][row % 2 * 2], at[row / 2][octet][row % 2 * 2 + 1]);
  }
};

}  // namespace moefuse::cuda::block_sparse
