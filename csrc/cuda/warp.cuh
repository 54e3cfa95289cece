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

// threadIdx.x, read afresh, so that a loop which is short of registers keeps nothing that follows from it.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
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

// A branch around a load would make it wait for the one before, so lanes past the last group take that one again.
template <int kBatch, class Index>
__device__ __forceinline__ bool rises_within(const Index* ends, int groups, int extent) {
  bool good = true;
#pragma unroll 1
  for (int first = 0; first < groups; first += kBatch * kWarp) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int group = min(first + i * kWarp + lane_index(), groups - 1);
      const Index before = ends[max(group - 1, 0)], end = ends[group];
      good &= (group > 0 ? before : 0) <= end & end <= extent;
    }
  }
  return __all_sync(kAllLanes, good);
}

// Whether `ends` rises from 0 and stays within `extent`.
__device__ __forceinline__ bool well_formed(Indices ends, int groups, int extent) {
  return ends.wide ? rises_within<2>(static_cast<const int64_t*>(ends.data), groups, extent)
                   : rises_within<4>(static_cast<const int32_t*>(ends.data), groups, extent);
}

// index[position], or the position itself if there is no index. It is one predicated load, which nothing waits for yet.
__device__ __forceinline__ int indexed(const int32_t* index, int position) {
  asm volatile("{ .reg .pred p; setp.ne.b64 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
               : "+r"(position)
               : "l"(index), "l"(index + position));
  return position;
}

}  // namespace moefuse::cuda
