// Which weights a lane holds.
//
// A warp has 32 of the tile's columns, as the 16 rows of two instructions, and lane 4g + t has rows g and g + 8 of
// each. Which column is which row is ours to choose, and is chosen so that decoding moves nothing between lanes.
#pragma once

#include "cuda/sm90/quantized/pipeline.cuh"

namespace moefuse::cuda::sm90::quantized {

// Otherwise the compiler works out every loop's and every epilogue's addresses at the start, and keeps them in
// registers.
__device__ __forceinline__ unsigned fresh_thread() { return settled(threadIdx.x) % kWarpgroup; }
__device__ __forceinline__ int fresh_lane() { return fresh_thread() % kWarp; }

// [instruction][row g or g + 8, + 2 * (first or second half of the step's depth)]
struct Fragments {
  uint32_t word[2][4];
};

// The warp's column that a lane has in row g + 8 * `lower` of an instruction.
__device__ __forceinline__ int column_of(int bits, bool transposed, int instruction, int lower) {
  const int g = fresh_lane() / 4;
  return transposed  ? 16 * instruction + 8 * lower + g
         : bits == 8 ? 16 * instruction + 2 * g + lower
                     : 4 * g + 2 * instruction + lower;
}

}  // namespace moefuse::cuda::sm90::quantized
