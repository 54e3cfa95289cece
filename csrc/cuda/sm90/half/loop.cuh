// The main loop for 16-bit operands.
#pragma once

#include "cuda/sm90/walk.cuh"

namespace moefuse::cuda::sm90 {

template <class Input, Major kMajorA, Major kMajorB>
class HalfLoop : public Walk {
 public:
  using T = Input;
  static constexpr Feed kFeed = Feed::kHalves;
  static constexpr Major kA = kMajorA, kB = kMajorB;
  struct Arguments {};

  __device__ HalfLoop(Shared& shared, const Params& params, Arguments, int warp) : Walk(shared, params, warp) {}

  template <class Sums>
  __device__ __forceinline__ void multiply_until(Sums& accumulator, const Tile& tile, int end) {
    with_slabs(accumulator, tile, [&](auto slabs) {
#pragma unroll 1
      for (; block_ < end; ++block_) {
        await_stage();
        multiply<T, kA, kB, decltype(slabs)::value>(accumulator);
        next_stage();
      }
    });
  }
};

}  // namespace moefuse::cuda::sm90
