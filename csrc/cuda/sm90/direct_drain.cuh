// The epilogue for fp32 results. They cannot wait in half their registers, so they leave straight from the accumulator.
#pragma once

#include "common/epilogue/epilogue.h"
#include "cuda/sm90/accumulator.cuh"

namespace moefuse::cuda::sm90 {

// Has the interface of `Drain`.
template <class Op, bool kTransposed>
class DirectDrain {
 public:
  __device__ DirectDrain(const Op& op, Slab (&)[2], int group, int warp)
      : op_(op), first_row_(group * kSlab + warp * 16 + lane_index() / 4) {}

  __device__ int steps() const { return 0; }
  __device__ void step(int) {}
  __device__ void begin(const Tile& tile) { tile_ = tile; }

  template <class Pairs>
  __device__ __forceinline__ void take(Pairs pairs) {
#pragma unroll
    for (int i = 0; i < kMaxSlabs * Accumulator::kPerSlab; i += 2) {
      const int row = tile_.row0 + first_row_ + i % 4 / 2 * 8;
      const int column = tile_.column0 + i / 4 * kChunk + 2 * (lane_index() % 4);
      const float2 pair = pairs(i / 2);
      if (i / Accumulator::kPerSlab >= tile_.slabs || row < tile_.row_begin || row >= tile_.row_end) continue;
      if constexpr (kTransposed) {
        put<1>(row, column, {{pair.x}});
        put<1>(row, column + 1, {{pair.y}});
      } else {
        put<2>(row, column, {{pair.x, pair.y}});
      }
    }
  }

 private:
  template <int V>
  __device__ __forceinline__ void put(int row, int column, Pack<float, V> pack) const {
    op_.apply(Site{tile_.group, row, column, 0}, [&](int) { return pack; }, Inputs<float, V>{});
  }

  const Op& op_;
  const int first_row_;
  Tile tile_{};
};

}  // namespace moefuse::cuda::sm90
