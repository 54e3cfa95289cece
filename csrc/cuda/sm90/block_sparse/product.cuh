// The block-sparse product: persistent clusters of two CTAs, like the grouped GEMM, whose queue and epilogue it uses.
//
//   warp 0       finds the next pair of tiles (first CTA only)
//   warps 1, 2   load by TMA
//   warps 4-11   multiply, and meanwhile finish the previous tile
#pragma once

#include "cuda/sm90/block_sparse/narrow_parts.cuh"
#include "cuda/sm90/block_sparse/wide_parts.cuh"

namespace moefuse::cuda::sm90::block_sparse {

template <class T, int kWidth, Major kW, Major kX>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kClusterSize) void sparse_product(const __grid_constant__ ProductParams params) {
  static_assert(sizeof(ProductShared<kWidth>) <= 227 * 1024, "more shared memory than a CTA can have");
  extern __shared__ Slab product_memory[];
  auto& shared = reinterpret_cast<ProductShared<kWidth>&>(product_memory);
  const int warp = uniform(threadIdx.x / kWarp);

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == kWarp) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&params.x) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&params.w) : "memory");
  }
  __syncthreads();
  sync_cluster();
  await_inputs();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0 && cluster_rank() == 0) schedule(shared, params);
    if (within(warp - 1, kLoaders)) load_strips<kWidth, kW, kX>(shared, params, warp - 1);
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<T, kW, kX>(shared, params, warp - 4);
    sync_cluster();
  }
}

}  // namespace moefuse::cuda::sm90::block_sparse
