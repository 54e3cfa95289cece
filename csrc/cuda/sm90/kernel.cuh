// The Hopper grouped GEMM: persistent clusters of two CTAs, whose warps each have one job.
//
//   warp 0       finds the next pair of tiles (first CTA only)
//   warp 1       loads by TMA
//   warps 2, 3   gather A, if it is gathered
//   warps 4-11   multiply, and meanwhile finish the previous tile
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/drain.cuh"
#include "cuda/sm90/gather_rows.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90 {

// What changes the inner loop. All else is a uniform branch.
template <class Element, Major kMajorA, Major kMajorB, bool kTransposes = false>
struct Variant {
  using T = Element;
  static constexpr Major kA = kMajorA, kB = kMajorB;

  template <class Epilogue>
  using DrainFor = Drain<typename Epilogue::template Op<T>, kTransposes>;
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
    if (tile.done()) break;
  }
  shared.queue.wait_until_read(position);  // for the reason at the end of `load_tiles`
}

// While the previous kernel ends and the first tile is found, memory would be idle. Have it bring some of B into L2.
__device__ __forceinline__ void warm_up(const Params& params) {
  const Product& product = params.product;
  const int64_t group = product.forecast.groups[blockIdx.x % product.forecast.count];
  const int64_t group_bytes = product.b.group_stride * sizeof(uint16_t), piece = params.warm_bytes / kWarp;
  const int64_t first = (blockIdx.x / product.forecast.count * kWarp + lane_index()) * piece;
  if (!within(group, int64_t{product.groups}) || first >= group_bytes) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(product.b.data) +
                                                                  group * group_bytes + first),
               "r"(int(min(piece, group_bytes - first))));
}

// Multiplies the tile's blocks from `block` up to `end`. With no slabs, it only keeps pace with the pipeline.
template <class V, int kSlabs, class Sums>
__device__ __forceinline__ void multiply_blocks(Shared& shared, Sums& accumulator, StageRing& ring, int group,
                                                int& block, int end) {
#pragma unroll 1
  for (; block < end; ++block, ring.advance()) {
    shared.full[ring.slot()].wait(ring.full_parity());
    if constexpr (kSlabs > 0) {
      Stage& stage = shared.stage(ring);
      accumulator.template multiply<typename V::T, V::kA, V::kB, kSlabs>(stage.a(group), stage.b[0], block > 0);
      accumulator.wait_for_earlier();
    }
    if (block > 0) shared.release(ring.previous_slot());
  }
}

template <class V, class Epilogue>
__device__ __forceinline__ void consume(Shared& shared, const Params& params, const Epilogue& epilogue, int warp) {
  const int group = warp / 4;
  const typename Epilogue::template Op<typename V::T> op(epilogue);
  typename V::template DrainFor<Epilogue> drain(op, shared.staging[group], group, warp % 4);
  Accumulator<decltype(drain)::kWidest> accumulator;
  TileQueue::Position position;
  StageRing ring(params.tiling);

  for (;;) {
    const Tile tile = shared.queue.pop(position);
    const int slabs = tile.has_rows_from(group * kSlab) ? tile.slabs : 0;
    int block = 0;
    const auto multiply_until = [&](int end) {
      if constexpr (decltype(drain)::kWidest > 3) {
        if (slabs > 3) return multiply_blocks<V, 4>(shared, accumulator, ring, group, block, end);
      }
      if (slabs > 2) return multiply_blocks<V, 3>(shared, accumulator, ring, group, block, end);
      if (slabs > 1) return multiply_blocks<V, 2>(shared, accumulator, ring, group, block, end);
      if (slabs > 0) return multiply_blocks<V, 1>(shared, accumulator, ring, group, block, end);
      multiply_blocks<V, 0>(shared, accumulator, ring, group, block, end);
    };

    // The steps of the previous tile's epilogue are spread among this tile's blocks, each in the shadow of one.
#pragma unroll 1
    for (int step = 0; step < drain.steps(); ++step) {
      multiply_until(min(tile.blocks, 1 + int(unsigned(step * tile.blocks) / drain.kMostSteps)));
      drain.step(step);
    }
    drain.begin(tile);
    multiply_until(tile.blocks);
    accumulator.wait();
    if (tile.done()) return;

    if (tile.blocks > 0) shared.release(ring.previous_slot());
    accumulator.template hand_over<typename V::T>(params.product, tile, [&](auto pairs) { drain.take(pairs); });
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
  if (warp == 2 && params.warm_bytes) warm_up(params);
  if (warp > 0 || !params.starts_early) await_inputs();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0) {
      if (cluster_rank() == 0) schedule(shared, params);
    } else if (warp == 1) {
      load_tiles<V::kA, V::kB>(shared, params);
    } else if (gathers) {
      gather_rows<V::kA>(shared, params, warp - 2);
    }
    sync_cluster();  // A CTA must outlive whatever its peer sends it.
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<V>(shared, params, epilogue, warp - 4);
    sync_cluster();
  }
}

}  // namespace moefuse::cuda::sm90
