// The kernel: four warps take a tile of up to 128 x 128, through a main loop and then an epilogue.
//
// A `Loop` says which epilogues it `serves`, names the 16-bit type of its results `with_half_type`, and has
// `multiply(product, tile, shared, transposed, finish)`. That ends in `finish(body)`, and `body` fills the `Results`.
#pragma once

#include "cuda/portable/drain.cuh"

namespace moefuse::cuda::portable {

using Kind = AnyEpilogue::Kind;

template <class Loop>
__device__ __forceinline__ void drain(const AnyEpilogue& epilogue, DType dtype, uint8_t* shared, const Tile& tile,
                                      bool transposed) {
  const auto run = [&](const auto& op, bool transposes) { Drain(op, shared, tile, transposes).run(); };
  if constexpr (Loop::serves(Kind::kFinalize)) {
    if (epilogue.kind == Kind::kFinalize) return run(Finalize::Op<float>(epilogue.finalize), false);
  }
  if constexpr (Loop::serves(Kind::kAddmm)) {
    if (epilogue.kind == Kind::kAddmm) return run(Addmm::Op<float>(epilogue.addmm), transposed);
  }
  Loop::with_half_type(dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (Loop::serves(Kind::kActivate)) {
      if (epilogue.kind == Kind::kActivate) return run(Activate::Op<T>(epilogue.activate), false);
    }
    if constexpr (Loop::serves(Kind::kActivateGrad)) {
      if (epilogue.kind == Kind::kActivateGrad) return run(ActivateGrad::Op<T>(epilogue.activate_grad), false);
    }
    run(Store::Op<T>(epilogue.store), transposed);
  });
}

// Lists all of the CTA's tiles, up to one that is `done`. The main loops have no registers to spare for a scheduler, or
// even for a tile.
__device__ __forceinline__ void list_tiles(const Product& product, const Tiling& tiling, Tile* list) {
  Scheduler scheduler(product, tiling);
  for (int turn = uniform(threadIdx.x / kWarp);; turn += kWarps) {
    const unsigned index = blockIdx.x + turn * gridDim.x;
    const Tile tile = scheduler.find(index / 2, index % 2);
    if (lane_index() == 0) list[turn] = tile;
    if (tile.done()) return;
  }
}

template <class Loop, class AnyProduct>
__global__ __launch_bounds__(kThreads, 2) void tensor_core_gemm(const __grid_constant__ AnyProduct product,
                                                                const __grid_constant__ Tiling tiling,
                                                                const __grid_constant__ AnyEpilogue epilogue,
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
      if constexpr (Loop::serves(Kind::kFinalize)) {
        if (wide) return body(*reinterpret_cast<Results<float>*>(shared));
      }
      Loop::with_half_type(product.dtype,
                           [&](auto type) { body(*reinterpret_cast<Results<decltype(type)>*>(shared)); });
    });
    drain<Loop>(epilogue, product.dtype, shared, tile, transposed);
    __syncthreads();
  }
}

template <class Loop, class AnyProduct>
void launch_loop(Context& context, const AnyProduct& product, const AnyEpilogue& epilogue, const Launch& prepared) {
  if (!Loop::serves(epilogue.kind)) throw std::logic_error("moefuse: this main loop was not built for this epilogue");
  launch(context, prepared.shape, tensor_core_gemm<Loop, AnyProduct>, product, prepared.tiling, epilogue, prepared.wide,
         prepared.transposed);
}

}  // namespace moefuse::cuda::portable
