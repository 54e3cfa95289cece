// Collective operations of one warp.
#pragma once

#include "cuda/launch.cuh"

namespace moefuse::cuda {

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }

// Returns `value`, which all lanes share, in a form that the compiler knows to be uniform.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Lane `lane`'s value, of any size in whole words.
template <class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  struct Words {
    uint32_t word[sizeof(T) / sizeof(uint32_t)];
  } words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = __shfl_sync(kAllLanes, word, lane);
  return bit_cast<T>(words);
}

// Hides where a value came from, so that the compiler computes it once instead of merging it into each of its uses.
template <class T>
__device__ __forceinline__ T settled(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// The sum over each aligned run of kLanes lanes, in all of them.
template <int kLanes = kWarp, class T>
__device__ __forceinline__ T sum_lanes(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// The sum over this lane and those before it.
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Whether `ends` rises from 0 and stays within `extent`.
__device__ __forceinline__ bool well_formed(Indices ends, int groups, int extent) {
  bool good = true;
#pragma unroll 4
  for (int group = lane_index(); group < groups; group += kWarp) {
    const int64_t begin = group > 0 ? ends[group - 1] : 0, end = ends[group];
    good &= begin <= end & end <= extent;
  }
  return __all_sync(kAllLanes, good);
}

}  // namespace moefuse::cuda
