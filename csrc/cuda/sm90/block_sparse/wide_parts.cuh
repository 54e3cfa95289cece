// The consumers for blocks of 64 and 128. A warpgroup computes yᵀ = Wᵀ · xᵀ for one part of the strip, so that wgmma's
// wide axis holds the samples.
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/block_sparse/product_pipeline.cuh"
#include "cuda/sm90/drain.cuh"

namespace moefuse::cuda::sm90::block_sparse {

template <class T, Major kW, Major kX>
__device__ __forceinline__ void consume(ProductShared<kSlab>& shared, const ProductParams& params, int warp) {
  const int group = warp / 4;
  const Store::Op<T> op(params.store);
  Drain<Store::Op<T>, kX == Major::kDepth> drain(op, shared.staging[group], group, warp % 4);
  Accumulator<kMaxSlabs> accumulator;
  TileQueue::Position position;
  Ring<kStages> ring;

  for (;;) {
    const Tile tile = shared.queue.pop(position);
    T bias[2] = {};
    if (params.bias && tile.has_rows_from(group * kSlab)) {
      const T* first = static_cast<const T*>(params.bias) + tile.row0 + warp * 16 + lane_index() / 4;
      bias[0] = first[0], bias[1] = first[8];
    }
    const float scale = params.strips.summary->scale;

    int multiplied = 0;
    const auto multiply = [&](auto slabs) {
#pragma unroll 1
      for (int index = 0; index < tile.blocks; ++index, ring.advance()) {
        shared.full[ring.slot()].wait(ring.full_parity());
        if (__any_sync(kAllLanes, shared.parts[ring.slot()] >> group & 1)) {
          auto& stage = shared.stages[ring.slot()];
          accumulator.template multiply<T, kW, kX, slabs>(stage.w[group].slab(), stage.x[0].slab(), multiplied > 0);
          if (multiplied < drain.steps()) drain.step(multiplied);
          ++multiplied;
          // Loads set the pace, so a stage is freed at once. The other warpgroup fills the gap.
          accumulator.wait();
        }
        shared.release(ring.slot());
      }
    };
    tile.slabs > 2 ? multiply(std::integral_constant<int, 4>{}) : multiply(std::integral_constant<int, 2>{});
#pragma unroll 1
    for (int step = multiplied; step < drain.steps(); ++step) drain.step(step);
    if (tile.done()) return;

    drain.begin(tile);
    const float* sums = accumulator.value;
    if (multiplied > 0 && !params.bias && scale == 1) {
      drain.take([&](int i) { return float2{sums[2 * i], sums[2 * i + 1]}; });
    } else {
      drain.take([&](int i) {
        const float2 pair = multiplied > 0 ? float2{sums[2 * i], sums[2 * i + 1]} : float2{};
        return float2{scale * pair.x + widen(bias[i % 2]), scale * pair.y + widen(bias[i % 2])};
      });
    }
  }
}

}  // namespace moefuse::cuda::sm90::block_sparse
