// The kernel: four warps take a tile of up to 128 x 128, through a main loop and then an epilogue.
//
// A `Loop` says whether it `kOnlyStores`, names the 16-bit type of its results `with_half_type`, and has
// `multiply(product, tile, shared, transposed, finish)`. That ends in `finish(body)`, and `body` fills the `Results`.
#pragma once

#include "cuda/portable/drain.cuh"

namespace moefuse::cuda::portable {

template <class Loop, class Epilogues>
__device__ __forceinline__ void drain(const Epilogues& any, DType dtype, uint8_t* shared, const Tile& tile,
                                      bool transposed) {
  with_epilogue(any, [&](const auto& epilogue) {
    using Epilogue = std::decay_t<decltype(epilogue)>;
    const auto run = [&](auto type) {
      const auto op = op_of<decltype(type)>(epilogue);
      Drain(op, shared, tile, kWritesDensely<Epilogue> && transposed).run();
    };
    if constexpr (Loop::kOnlyStores && !std::is_same_v<Epilogue, Store>) {
      return;  // The host has refused it.
    } else if constexpr (kTakesSums<Epilogue>) {
      run(float{});
    } else {
      Loop::with_half_type(dtype, run);
    }
  });
}

// Lists all of the CTA's tiles, up to one that is `done`. The main loops have no registers to spare for a scheduler, or
// even for a tile.
__device__ __forceinline__ void list_tiles(const Problem& product, const Tiling& tiling, Tile* list) {
  Scheduler scheduler(product, tiling);
  for (int turn = uniform(threadIdx.x / kWarp);; turn += kWarps) {
    const unsigned index = blockIdx.x + turn * gridDim.x;
    const Tile tile = scheduler.find(index / 2, index % 2);
    if (lane_index() == 0) list[turn] = tile;
    if (tile.done()) return;
  }
}

template <class Loop, class AnyProduct, class Epilogues>
__global__ __launch_bounds__(kThreads, 2) void tensor_core_gemm(const __grid_constant__ AnyProduct product,
                                                                const __grid_constant__ Tiling tiling,
                                                                const __grid_constant__ Epilogues epilogue,
                                                                const bool wide, const bool transposed) {
  extern __shared__ __align__(128) uint8_t stages[];
  uint8_t* const shared = stages;
  __shared__ Tile tiles[2 * kMostTiles + kWarps];  // Of a ticket's two tiles, one may be missing.
  await_inputs();
  list_tiles(product, tiling, tiles);
  __syncthreads();

  for (int turn = 0; !tiles[turn].done(); ++turn) {
    const Tile& tile = tiles[turn];
    if (!tile.has_rows_from(0)) continue;
    Loop::multiply(product, tile, shared, transposed, [&](auto body) {
      if constexpr (!Loop::kOnlyStores) {
        if (wide) return body(*reinterpret_cast<Results<float>*>(shared));
      }
      Loop::with_half_type(product.dtype,
                           [&](auto type) { body(*reinterpret_cast<Results<decltype(type)>*>(shared)); });
    });
    drain<Loop>(epilogue, product.dtype, shared, tile, transposed);
    __syncthreads();
  }
}

template <class Loop, class AnyProduct, class Epilogues>
void launch_loop(Context& context, const AnyProduct& product, const Epilogues& epilogue, const Launch& prepared) {
  launch(context, prepared.shape, tensor_core_gemm<Loop, AnyProduct, Epilogues>, product, prepared.tiling, epilogue, prepared.wide,
         prepared.transposed);
}

}  // namespace moefuse::cuda::portable
