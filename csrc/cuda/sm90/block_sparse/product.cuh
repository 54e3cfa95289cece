// The block-sparse product, on the grouped GEMM's stages, queue and epilogue. It computes yᵀ = Wᵀ · xᵀ, so that wgmma's
// wide axis holds samples: a tile's rows are a strip, its columns are samples, and its `blocks` are the steps from
// `depth0` on. The two CTAs of a cluster have the same strip, and each loads one warpgroup's weights for both.
//
//   warp 0       finds the next pair of tiles (first CTA only)
//   warp 1       loads by TMA
//   warps 4-11   multiply, and meanwhile finish the previous tile
#pragma once

#include "common/epilogue/store.h"
#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/block_sparse/strips.cuh"
#include "cuda/sm90/drain.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90::block_sparse {

struct ProductParams {
  CUtensorMap x, w;
  Strips strips;
  Store y;
  const void* bias;
  int size, samples, features;
  int slabs;  // of samples, in a full tile
  int pairs;  // of tiles, in each strip
  int band;   // All strips finish this many pairs before any starts the next, so that their part of x stays in L2.
};

struct ProductShared : Shared {
  unsigned users[kStages];  // a bit for each warpgroup that has weights in the stage
};

static_assert(sizeof(ProductShared) <= 227 * 1024, "more shared memory than a CTA can have");

// Heavy strips go first, for all samples, since they would hold up the end. Within a band the longest go first too,
// and only the first band can be narrow, which leaves the most short tiles to even out the end.
__device__ __forceinline__ Tile find_tile(const ProductParams& params, int heavy, int ticket, int rank) {
  if (ticket >= params.strips.count * params.pairs) return {-1};
  int strip = ticket / params.pairs, pair = ticket % params.pairs;
  if (strip >= heavy) {
    const int light = params.strips.count - heavy, place = ticket - heavy * params.pairs;
    const int missing = round_up(params.pairs, params.band) - params.pairs;
    const int end = (place / light + missing) / params.band * params.band + params.band - missing;
    const int begin = max(end - params.band, 0);
    strip = heavy + (place - begin * light) / (end - begin);
    pair = begin + (place - begin * light) % (end - begin);
  }
  const Strip found = params.strips.strips[strip];
  Tile tile = {0, found.feature, found.feature, min(found.feature + kTileRows, params.features)};
  tile.column0 = (pair * kClusterSize + rank) * params.slabs * kSlab;
  tile.slabs = min(params.slabs, ceil_div(max(params.samples - tile.column0, 0), kSlab));
  tile.depth0 = found.first_step;
  tile.blocks = found.steps;
  return tile;
}

// Tiles differ in length, so a cluster draws its next ticket only when its tile has this many steps left to load. The
// loading warp gives notice of that on the `edge` barrier.
constexpr int kNoticeSteps = 8;

__device__ __forceinline__ void schedule(Shared& shared, const ProductParams& params) {
  const int heavy = params.strips.summary->heavy;
  TileQueue::Position position;
  Ring<1> notices;
  for (int ticket = blockIdx.x / kClusterSize;; notices.advance()) {
    const Tile tile = find_tile(params, heavy, ticket, lane_index() % kClusterSize);
    shared.queue.wait_for_room(position);
    shared.queue.push(position, tile);
    if (tile.done()) break;
    shared.edge.wait(notices.full_parity());
    ticket = gridDim.x / kClusterSize + uniform(lane_index() == 0 ? atomicAdd(&params.strips.summary->tickets, 1) : 0);
  }
  shared.queue.wait_until_read(position);  // for the reason at the end of `load_strips`
}

template <Major kW, Major kX>
__device__ __forceinline__ void load_strips(ProductShared& shared, const ProductParams& params) {
  const int rank = cluster_rank(), in_block = params.size - 1;
  TileQueue::Position position;
  Ring<kStages> ring;

  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    const Step* steps = params.strips.steps + tile.depth0;
    const int notice_at = max(tile.blocks - kNoticeSteps, 0);
    if (tile.blocks == 0 && elect_one()) shared.edge.arrive();
    Step mine{};
#pragma unroll 1
    for (int index = 0; index < tile.blocks; ++index, ring.advance()) {
      if (index % kWarp == 0) mine = steps[min(index + lane_index(), tile.blocks - 1)];
      const Step step = from_lane(mine, index % kWarp);
      const unsigned users = (step.block[0] >= 0) | (step.block[1] >= 0) << 1;
      const int block = rank == 0 ? step.block[0] : step.block[1];

      Stage& stage = shared.stages[ring.slot()];
      Barrier& full = shared.full[ring.slot()];
      shared.empty[ring.slot()].wait(ring.empty_parity());
      if (elect_one()) {
        shared.users[ring.slot()] = users;
        full.expect((__popc(users) + tile.slabs) * sizeof(Slab));
        if (block >= 0) {
          load_slab<kW>(stage.a(rank), params.w, rank * kSlab & in_block, {step.feature & in_block, block}, full, true);
        }
#pragma unroll
        for (int slab = 0; slab < kMaxSlabs; ++slab) {
          if (slab < tile.slabs)
            load_slab<kX>(stage.b[slab], params.x, tile.column0 + slab * kSlab, {step.feature, 0}, full);
        }
        if (index == notice_at) shared.edge.arrive();
      }
      __syncwarp();
    }
  }
  // The peer's last arrivals can queue behind its results, and must land before this CTA ends.
  for (int stage = 0; stage < kStages; ++stage, ring.advance()) shared.empty[ring.slot()].wait(ring.empty_parity());
}

template <class T, Major kW, Major kX>
__device__ __forceinline__ void consume(ProductShared& shared, const ProductParams& params, int warp) {
  const int group = warp / 4;
  const Store::Op<T> op(params.y);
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
        if (__any_sync(kAllLanes, shared.users[ring.slot()] >> group & 1)) {
          Stage& stage = shared.stages[ring.slot()];
          accumulator.template multiply<T, kW, kX, slabs>(stage.a(group), stage.b[0], multiplied > 0);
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

template <class T, Major kW, Major kX>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kClusterSize) void sparse_product(const __grid_constant__ ProductParams params) {
  extern __shared__ ProductShared product_memory[];
  ProductShared& shared = product_memory[0];
  const int warp = uniform(threadIdx.x / kWarp);

  if (threadIdx.x == 0) shared.init(false);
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
    if (warp == 1) load_strips<kW, kX>(shared, params);
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<T, kW, kX>(shared, params, warp - 4);
    sync_cluster();
  }
}

}  // namespace moefuse::cuda::sm90::block_sparse
