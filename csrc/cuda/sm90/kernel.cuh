// The Hopper grouped GEMM: persistent clusters of two CTAs, whose warps each have one job.
//
//   warp 0       finds the next pair of tiles (first CTA only)
//   warp 1       loads by TMA
//   warps 2, 3   gather A, if it is gathered
//   warps 4-11   multiply, and meanwhile finish the previous tile
#pragma once

#include "cuda/sm90/direct_drain.cuh"
#include "cuda/sm90/drain.cuh"
#include "cuda/sm90/gather_rows.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90 {

// What changes the inner loop. All else is a uniform branch.
template <class Element, Major kMajorA, Major kMajorB, class Result = Element, bool kTransposes = false>
struct Variant {
  using T = Element;
  static constexpr Major kA = kMajorA, kB = kMajorB;

  template <class Epilogue>
  using Op = typename Epilogue::template Op<Result>;

  template <class Epilogue>
  using DrainFor =
      std::conditional_t<sizeof(Result) == 2, Drain<Op<Epilogue>, kTransposes>, DirectDrain<Op<Epilogue>, kTransposes>>;
};

__device__ __forceinline__ void schedule(Shared& shared, const Params& params) {
  Scheduler scheduler(params.product, params.tiling);
  TileQueue::Position position;
  for (int turn = blockIdx.x / kClusterSize;; turn += gridDim.x / kClusterSize) {
    shared.queue.wait_for_room(position);
    int ticket = turn;
    if (params.tickets) {
      // A ticket held in reserve is lost to the balance, which matters where one tile can take very long.
      if (params.product.split == Split::kDepth) shared.queue.wait_until_read(position);
      ticket = uniform(lane_index() == 0 ? atomicAdd(params.tickets, 1) : 0);
    }
    const Tile tile = scheduler.find(ticket, lane_index() % kClusterSize);
    shared.queue.push(position, tile);
    if (tile.done()) return;
  }
}

template <class V, class Epilogue>
__device__ __forceinline__ void consume(Shared& shared, const Product& product, const Epilogue& epilogue, int warp) {
  const int group = warp / 4;
  const typename V::template Op<Epilogue> op(epilogue);
  typename V::template DrainFor<Epilogue> drain(op, shared.staging[group], group, warp % 4);
  Accumulator accumulator;
  TileQueue::Position position;
  Ring<kStages> ring;

  for (;;) {
    const Tile tile = shared.queue.pop(position);
    const bool has_rows = tile.has_rows_from(group * kSlab);
    const int steps = drain.steps();

    // Each turn starts one block of this tile, and does one step of the previous tile's epilogue in its shadow.
#pragma unroll 1
    for (int turn = 0; turn < max(tile.blocks, steps + 1); ++turn) {
      if (turn < tile.blocks) {
        const Stage& stage = shared.stages[ring.slot()];
        shared.full[ring.slot()].wait(ring.full_parity());
        if (has_rows) {
          accumulator.multiply<typename V::T, V::kA, V::kB>(stage.a[group], stage.b[0], tile.slabs, turn > 0);
          accumulator.wait_for_earlier();
        }
        if (turn > 0) shared.release(ring.previous_slot());
        ring.advance();
      }
      if (turn < steps) drain.step(turn);
      if (turn == steps) drain.begin(tile);
    }
    accumulator.wait();
    if (tile.done()) return;

    if (tile.blocks > 0) shared.release(ring.previous_slot());
    accumulator.hand_over<typename V::T>(product, tile, [&](auto pairs) { drain.take(pairs); });
  }
}

template <class V, class Epilogue>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kClusterSize) void grouped_gemm(const __grid_constant__ Params params,
                                                     const __grid_constant__ Epilogue epilogue) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / kWarp);
  const bool gathers = params.product.gather.index != nullptr;

  if (threadIdx.x == 0) shared.init(gathers);
  if (threadIdx.x == kWarp && params.loads) {
    if (!gathers) asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&params.b) : "memory");
  }
  __syncthreads();
  sync_cluster();
  await_inputs();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == 0) {
      if (cluster_rank() == 0) schedule(shared, params);
    } else if (warp == 1) {
      load_tiles<V::kA, V::kB>(shared, params);
    } else if (gathers) {
      gather_rows<V::kA>(shared, params, warp - 2);
    }
    sync_cluster();  // A CTA must outlive whatever its peer sends it.
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<V>(shared, params.product, epilogue, warp - 4);
    sync_cluster();
  }
}

}  // namespace moefuse::cuda::sm90
