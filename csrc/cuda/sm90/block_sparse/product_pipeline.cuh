// How a product's operands reach shared memory. A tile's rows are a strip, its columns are samples, and its `blocks`
// are the steps from `depth0` on. The two CTAs of a cluster have the same strip, and each loads half of the weights for
// both.
#pragma once

#include "common/epilogue/store.h"
#include "cuda/sm90/block_sparse/boxes.cuh"
#include "cuda/sm90/block_sparse/strips.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kLoaders = 2;  // warps, which take the steps in turn

struct ProductParams {
  CUtensorMap x, w;
  Strips strips;
  Store store;  // y, with the rows that wgmma gives it
  const void* bias;
  int size, samples, features;
  int slabs;  // of samples, in a full tile
  int pairs;  // of tiles, in each strip
  int band;   // All strips finish this many pairs before any starts the next, so that their part of x stays in L2.
};

// The parts of a strip are kWidth features wide.
template <int kWidth>
struct ProductShared {
  static constexpr int kParts = kStripWidth / kWidth, kSlots = kStages * kSlab / kWidth;

  struct Stage {
    Box<kSlab * kWidth> x[kMaxSlabs];
    Box<kWidth * kWidth> w[kParts];
  };

  Stage stages[kSlots];
  Slab staging[kConsumerGroups][2];
  Barrier full[kSlots], empty[kSlots];
  Barrier notice;
  TileQueue queue;
  unsigned parts[kSlots];  // a bit for each that has a block in the stage

  __device__ void init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(kClusterSize * kConsumerWarps);
    }
    notice.init(1);
    queue.init(kConsumerWarps + kLoaders);
    Barrier::publish();
  }

  __device__ void release(int slot) {
    if (lane_index() < kClusterSize) empty[slot].arrive_at(lane_index());
  }
};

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
  Tile tile = {0, found.feature, found.feature, min(found.feature + kStripWidth, params.features)};
  tile.column0 = (pair * kClusterSize + rank) * params.slabs * kSlab;
  tile.slabs = min(params.slabs, ceil_div(max(params.samples - tile.column0, 0), kSlab));
  tile.depth0 = found.first_step;
  tile.blocks = found.steps;
  return tile;
}

// Tiles differ in length, so a cluster draws its next ticket only when its tile has this many steps left to load.
constexpr int kNoticeSteps = 8;

template <int kWidth>
__device__ __forceinline__ void schedule(ProductShared<kWidth>& shared, const ProductParams& params) {
  const int heavy = params.strips.summary->heavy;
  TileQueue::Position position;
  Ring<1> notices;
  for (int ticket = blockIdx.x / kClusterSize;; notices.advance()) {
    const Tile tile = find_tile(params, heavy, ticket, lane_index() % kClusterSize);
    shared.queue.wait_for_room(position);
    shared.queue.push(position, tile);
    if (tile.done()) break;
    shared.notice.wait(notices.full_parity());
    ticket = gridDim.x / kClusterSize + uniform(lane_index() == 0 ? atomicAdd(&params.strips.summary->tickets, 1) : 0);
  }
  shared.queue.wait_until_read(position);  // for the reason at the end of `load_strips`
}

// What the loaders of one CTA need of a step.
template <int kParts>
struct OwnStep {
  static constexpr int kBlocks = kParts / kClusterSize;
  int feature;
  unsigned parts;
  int block[kBlocks];

  static __device__ OwnStep of(const Step& step, int rank) {
    OwnStep own = {step.feature};
#pragma unroll
    for (int part = 0; part < kParts; ++part) own.parts |= (step.block[part] >= 0) << part;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) own.block[i] = step.block[i * kClusterSize + rank];
    return own;
  }
};

template <int kWidth, Major kW, Major kX>
__device__ __forceinline__ void load_strips(ProductShared<kWidth>& shared, const ProductParams& params, int loader) {
  const int rank = cluster_rank(), in_block = params.size - 1;
  TileQueue::Position position;
  Ring<ProductShared<kWidth>::kSlots> ring{unsigned(loader)};
  int index = loader;

  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    if (tile.blocks == 0 && loader == 0 && elect_one()) shared.notice.arrive();
    const int notice_at = max(tile.blocks - kNoticeSteps, 0);
    const Step* steps = params.strips.steps + tile.depth0;
    OwnStep<kStripWidth / kWidth> held{};  // Each lane has one of the next steps.
#pragma unroll 1
    for (; index < tile.blocks; index += kLoaders, ring.count += kLoaders) {
      const int holder = unsigned(index) / kLoaders % kWarp;
      if (holder == 0) held = held.of(steps[min(index + lane_index() * kLoaders, tile.blocks - 1)], rank);
      const auto step = from_lane(held, holder);
      auto& stage = shared.stages[ring.slot()];
      Barrier& full = shared.full[ring.slot()];
      shared.empty[ring.slot()].wait(ring.empty_parity());
      if (elect_one()) {
        shared.parts[ring.slot()] = step.parts;
        full.expect(__popc(step.parts) * sizeof(stage.w[0]) + tile.slabs * sizeof(stage.x[0]));
#pragma unroll
        for (int i = 0; i < step.kBlocks; ++i) {
          const int part = i * kClusterSize + rank;
          if (step.block[i] < 0) continue;
          load_slab<kW>(stage.w[part].slab(), params.w, part * kWidth & in_block,
                        {step.feature & in_block, step.block[i]}, full, true);
        }
#pragma unroll
        for (int slab = 0; slab < kMaxSlabs; ++slab) {
          if (slab >= tile.slabs) continue;
          load_slab<kX>(stage.x[slab].slab(), params.x, tile.column0 + slab * kSlab, {step.feature, 0}, full);
        }
        if (index == notice_at) shared.notice.arrive();
      }
      __syncwarp();
    }
    index -= tile.blocks;
  }
  // The peer's last arrivals can queue behind its results, and must land before this CTA ends.
  for (int slot = 0; slot < shared.kSlots; slot += kLoaders, ring.count += kLoaders)
    shared.empty[ring.slot()].wait(ring.empty_parity());
}

}  // namespace moefuse::cuda::sm90::block_sparse
