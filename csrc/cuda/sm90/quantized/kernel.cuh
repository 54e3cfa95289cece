// The Hopper grouped GEMM for `QuantizedWeights`. Its clusters, tiles and warps are those of ../shell.cuh, but the two
// warpgroups that multiply divide a tile's columns, and each finishes its sums before it starts the next tile.
#pragma once

#include "cuda/sm90/quantized/drain.cuh"
#include "cuda/sm90/quantized/params.cuh"
#include "cuda/sm90/quantized/producers.cuh"
#include "cuda/sm90/shell.cuh"

namespace moefuse::cuda::sm90::quantized {

template <class Loop, class Totals>
__device__ __forceinline__ void multiply_tile(Totals (&sums)[2], Stages& stages, const Params& params, const Tile& tile,
                                              int warp) {
  if (params.product.w.bits == 8) {
    Loop::template multiply<8>(sums, stages, params, tile, warp);
  } else {
    Loop::template multiply<4>(sums, stages, params, tile, warp);
  }
}

// Takes the lowest instruction from kRows on that covers the tile; even a tile of no rows, to keep its CTA in step with
// the other. The sums are copied, so that one drain serves all these heights.
template <class Loop, int kRows, class Totals>
__device__ __forceinline__ void multiply_low_tile(Totals (&totals)[2], Stages& stages, const Params& params,
                                                  const Tile& tile, int warp) {
  if constexpr (kRows < kLowRows) {
    if (tile.has_rows_from(kRows))
      return multiply_low_tile<Loop, kRows + Loop::kRowStep>(totals, stages, params, tile, warp);
  }
  typename Loop::template Totals<kRows> sums[2] = {};
  multiply_tile<Loop>(sums, stages, params, tile, warp);
  // The assembler cannot merge the registers of instructions of different sizes, and must be kept from trying.
  const int zero = settled(tile.group) >> 31;
#pragma unroll
  for (int i = 0; i < kRows; ++i) totals[i % 2].value[i / 2] = sums[i % 2].value[i / 2] + zero;
}

template <class Loop>
__device__ __forceinline__ void consume(Shared& shared, const Params& params, const QuantizedEpilogue& epilogue, int warp) {
  TileQueue::Position position;
  Stages stages(shared, params);
  Drain<Loop> drain(shared, params, epilogue, warp);
  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    drain.begin(tile);
    if (Loop::kMostRows > kLowRows && tile.has_rows_from(kLowRows)) {
      typename Loop::template Totals<Loop::kMostRows> sums[2] = {};
      if (tile.blocks > 0) multiply_tile<Loop>(sums, stages, params, tile, warp);
      drain.finish(tile, sums);
    } else {
      typename Loop::template Totals<kLowRows> sums[2] = {};
      if (tile.blocks > 0) multiply_low_tile<Loop, Loop::kRowStep>(sums, stages, params, tile, warp);
      drain.finish(tile, sums);
    }
  }
}

template <class Loop>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kClusterSize) void quantized_gemm(const __grid_constant__ Params params,
                                                       const __grid_constant__ QuantizedEpilogue epilogue) {
  extern __shared__ Shared quantized_memory[];
  Shared& shared = quantized_memory[0];
  const auto produce = [&](int warp) {
    if (warp == 1) {
      load_weights(shared, params);
    } else if (params.product.gather.index) {
      gather_rows(shared, params, warp - 2);
    } else if (warp == 2) {
      load_rows(shared, params);
    }
  };
  run_warps<56>(shared, params, [](int) { await_inputs(); }, produce, [&](int warp) { consume<Loop>(shared, params, epilogue, warp); });
}

template <class Loop>
void launch_loop(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  const Launch prepared = prepare(context, product, Loop::kMostRows);
  launch(context, prepared.shape, quantized_gemm<Loop>, prepared.params, epilogue);
}

}  // namespace moefuse::cuda::sm90::quantized
