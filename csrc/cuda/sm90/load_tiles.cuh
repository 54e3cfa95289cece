// The warp that loads operands through TMA: B, shared with the other CTA where it can be, and A unless it is gathered.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

// Where a block lies in an operand's tensor map; see params.cu for the two kinds.
struct BlockPlace {
  int depth, layer;
};

// What `createpolicy` gives for whole accesses.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

template <Major kMajor>
__device__ __forceinline__ void load_slab(Slab& slab, const CUtensorMap& map, int outer, BlockPlace block,
                                          Barrier& barrier, bool to_both = false,
                                          Eviction eviction = Eviction::kNormal) {
  const int x = kMajor == Major::kDepth ? block.depth : outer, y = kMajor == Major::kDepth ? outer : block.depth;
  if (to_both) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5}], [%2], %6, %7;" ::"r"(shared_address(&slab)),
        "l"(&map), "r"(barrier.address()), "r"(x), "r"(y), "r"(block.layer), "h"(uint16_t{0b11}),
        "l"(uint64_t(eviction))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(&slab)),
        "l"(&map), "r"(barrier.address()), "r"(x), "r"(y), "r"(block.layer), "l"(uint64_t(eviction))
        : "memory");
  }
}

// Zeroes the slab outside depths [begin, end). Both operands need this, since the neighbouring group may hold NaN.
template <Major kMajor>
__device__ __forceinline__ void trim_slab(Slab& slab, int begin, int end) {
#pragma unroll 1
  for (int depth = 0; depth < kBlockDepth; ++depth) {
    if (depth >= begin && depth < end) continue;
    for (int outer = lane_index(); outer < kSlab; outer += kWarp) {
      const int line = kMajor == Major::kDepth ? outer : depth, place = kMajor == Major::kDepth ? depth : outer;
      reinterpret_cast<uint16_t*>(&slab.at(line, place / kChunk))[place % kChunk] = 0;
    }
  }
}

template <Major kA, Major kB>
__device__ __forceinline__ void load_tiles(Shared& shared, const Params& params) {
  const Product& product = params.product;
  const bool by_depth = product.split == Split::kDepth;
  // Windows cut a group's first block for free, but only across lines. Otherwise its end blocks are trimmed by hand.
  constexpr bool kHasWindows = kA == Major::kOuter && kB == Major::kOuter;
  const int rank = cluster_rank();
  const Eviction b_eviction = params.streams_b ? Eviction::kFirst : Eviction::kNormal;
  TileQueue::Position position;
  StageRing ring(params.tiling);
  Ring<1> edges;

  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    const int row_slabs = ceil_div(tile.row_end - tile.row0, kSlab);
    int columns[kMaxSlabs];
#pragma unroll
    for (int slab = 0; slab < kMaxSlabs; ++slab) columns[slab] = product.columns.stored(tile.column0 + slab * kSlab);
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
      const int depth = tile.depth0 + block * kBlockDepth;
      const int begin = tile.depth_begin - depth, end = tile.depth_end - depth;
      // The extension's blocks follow the product's own.
      const bool extends = kA == Major::kDepth && depth >= product.depth;
      const CUtensorMap &a = extends ? params.extension_a : params.a, &b = extends ? params.extension_b : params.b;
      const int a_slabs = product.gather.index && !extends ? 0 : row_slabs;
      BlockPlace b_block = {extends ? depth - round_up(product.depth, kBlockDepth) : depth, by_depth ? 0 : tile.group};
      if (kHasWindows && by_depth) b_block = {-max(begin, 0), max(depth, tile.depth_begin)};
      const BlockPlace a_block = {b_block.depth, product.split == Split::kRows ? 0 : b_block.layer};
      const bool trims = !kHasWindows && by_depth && (begin > 0 || end < kBlockDepth);
      const bool shares = tile.shares_b && !trims;

      Stage& stage = shared.stage(ring);
      Barrier& landed = trims ? shared.edge : shared.full[ring.slot()];
      shared.empty[ring.slot()].wait(ring.empty_parity());
      if (elect_one()) {
        landed.expect((a_slabs + tile.slabs) * sizeof(Slab));
#pragma unroll
        for (int slab = 0; slab < kMaxSlabs; ++slab) {
          if (slab >= tile.slabs || (shares && slab % kClusterSize != rank)) continue;
          load_slab<kB>(stage.b[slab], b, columns[slab], b_block, landed, shares, b_eviction);
        }
#pragma unroll
        for (int slab = 0; slab < kConsumerGroups; ++slab) {
          if (slab < a_slabs) load_slab<kA>(stage.a(slab), a, tile.row0 + slab * kSlab, a_block, landed);
        }
      }
      __syncwarp();

      if (trims) {
        landed.wait(edges.full_parity());
        edges.advance();
        for (int slab = 0; slab < a_slabs; ++slab) trim_slab<kA>(stage.a(slab), begin, end);
        for (int slab = 0; slab < tile.slabs; ++slab) trim_slab<kB>(stage.b[slab], begin, end);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (lane_index() == 0) shared.full[ring.slot()].arrive();
      }
    }
  }
  // The peer's last arrivals can queue behind its results, and must land before this CTA ends.
  for (int stage = 0; stage < ring.size(); ++stage, ring.advance()) shared.empty[ring.slot()].wait(ring.empty_parity());
}

}  // namespace moefuse::cuda::sm90
