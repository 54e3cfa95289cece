// The Hopper grouped GEMM for quantised weights. Its clusters, tiles and warps are those of ../kernel.cuh, but the two
// warpgroups that multiply divide a tile's columns, and each finishes its sums before it starts the next tile.
#pragma once

#include "cuda/sm90/quantized/drain.cuh"
#include "cuda/sm90/quantized/params.cuh"
#include "cuda/sm90/quantized/producers.cuh"

namespace moefuse::cuda::sm90::quantized {

// Each height has a drain of its own: the assembler cannot merge the registers of instructions of different sizes.
template <int kRows, class Loop>
__device__ __forceinline__ void run_tile(Stages& stages, Drain<Loop>& drain, const Params& params, const Tile& tile,
                                         int warp) {
  typename Loop::template Totals<kRows> sums[2] = {};
  if (params.product.w.bits == 8) {
    Loop::template multiply<8>(sums, stages, params, tile, warp);
  } else {
    Loop::template multiply<4>(sums, stages, params, tile, warp);
  }
  drain.finish(tile, sums);
}

template <class Loop>
__device__ __forceinline__ void consume(Shared& shared, const Params& params, const AnyEpilogue& epilogue, int warp) {
  TileQueue::Position position;
  Stages stages(shared, params);
  Drain<Loop> drain(shared, params, epilogue, warp);
  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    drain.begin(tile);
    if (!tile.has_rows_from(32)) {  // Even a tile of no rows, which keeps its CTA in step with the other.
      run_tile<32>(stages, drain, params, tile, warp);
    } else if (Loop::kMostRows == 64 || !tile.has_rows_from(64)) {
      run_tile<64>(stages, drain, params, tile, warp);
    } else {
      run_tile<Loop::kMostRows>(stages, drain, params, tile, warp);
    }
  }
}

template <class Loop>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kClusterSize) void quantized_gemm(const __grid_constant__ Params params,
                                                       const __grid_constant__ AnyEpilogue epilogue) {
  extern __shared__ Shared quantized_memory[];
  Shared& shared = quantized_memory[0];
  const int warp = uniform(threadIdx.x / kWarp);
  const bool gathers = params.product.gather.index != nullptr;

  if (threadIdx.x == 0) shared.init(gathers);
  if (threadIdx.x == kWarp) {
    if (!gathers) asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&params.w) : "memory");
  }
  __syncthreads();
  sync_cluster();
  await_inputs();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == 0) {
      if (cluster_rank() == 0) schedule(shared, params);
    } else if (warp == 1) {
      load_weights(shared, params);
    } else if (gathers) {
      gather_rows(shared, params, warp - 2);
    } else if (warp == 2) {
      load_rows(shared, params);
    }
    sync_cluster();  // A CTA must outlive whatever its peer sends it.
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<Loop>(shared, params, epilogue, warp - 4);
    sync_cluster();
  }
}

template <class Loop>
void launch_loop(Context& context, const QuantizedProduct& product, const AnyEpilogue& epilogue) {
  const Launch prepared = prepare(context, product, Loop::kMostRows);
  launch(context, prepared.shape, quantized_gemm<Loop>, prepared.params, epilogue);
}

}  // namespace moefuse::cuda::sm90::quantized
