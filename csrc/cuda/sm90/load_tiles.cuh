// The warp that loads operands through TMA: B, shared with the other CTA where it can be, and A unless it is gathered.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

// Where a block lies in an operand's tensor map; see params.cu for the two kinds.
struct BlockPlace {
  int depth, layer;
};

// What the stages are filled with.
enum class Feed {
  kHalves,  // 16-bit operands
  kPacked,  // the same, but B as packed codes in the middle of its slabs
  kFp8,     // E4M3 codes in pairs; where the groups split the depth, each block of it is a layer
};

template <Major kMajor>
__device__ __forceinline__ void load_slab(Slab& slab, const CUtensorMap& map, int outer, BlockPlace block,
                                          Barrier& barrier, bool to_both = false,
                                          Eviction eviction = Eviction::kNormal) {
  const int x = kMajor == Major::kDepth ? block.depth : outer, y = kMajor == Major::kDepth ? outer : block.depth;
  load_box<3>(&slab, map, {x, y, block.layer}, barrier, eviction, to_both);
}

// A slab's worth of codes, and where they land: so that each half of them lies in the half that it is decoded to.
__device__ __forceinline__ int bytes_of_codes(int bits) { return kSlab * kSlab / 8 * bits; }
__device__ __forceinline__ uint8_t* codes_in(Slab& slab, int bits) {
  return reinterpret_cast<uint8_t*>(&slab) + (sizeof(Slab) - bytes_of_codes(bits)) / 2;
}

// Where a pair of tiles shares B, its CTAs take turns to decode each half of it, and send each other the result.
__device__ __forceinline__ bool decodes(const Tile& tile, int half, int block) {
  return ((cluster_rank() + half + block) & tile.shares_b) == 0;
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

template <Feed kFeed, Major kA, Major kB>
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
    int part = 0, depth = tile.depth0, part_end = tile.depth_end;
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block, depth += kBlockDepth, ring.advance()) {
      // The extensions' blocks follow the product's own.
      while (kA == Major::kDepth && depth >= part_end) depth = 0, part_end = product.extensions[part++].depth;
      const int begin = tile.depth_begin - depth, end = tile.depth_end - depth;
      const int a_slabs = product.gather.index && part == 0 ? 0 : row_slabs;
      BlockPlace b_block = {depth, by_depth ? 0 : tile.group};
      if (kHasWindows && by_depth) b_block = {-max(begin, 0), max(depth, tile.depth_begin)};
      if (kFeed == Feed::kFp8 && by_depth) b_block = {0, depth / kBlockDepth};
      const BlockPlace a_block = {b_block.depth, product.split == Split::kRows ? 0 : b_block.layer};
      const bool trims = kFeed == Feed::kHalves && !kHasWindows && by_depth && (begin > 0 || end < kBlockDepth);
      const bool shares = tile.shares_b && !trims, packed = kFeed == Feed::kPacked && part == 0;
      const bool up_is_apart = kFeed == Feed::kHalves && kA == Major::kDepth && product.b_up && part == 0;

      Stage& stage = shared.stage(ring);
      Barrier& landed = trims ? shared.edge : shared.full[ring.slot()];
      shared.empty[ring.slot()].wait(ring.empty_parity());
      if (elect_one()) {
        const int bits = params.code_bits;
        const int coded =
            decodes(tile, 0, block) * min(tile.slabs, 2) + decodes(tile, 1, block) * max(tile.slabs - 2, 0);
        landed.expect(a_slabs * sizeof(Slab) + (packed ? coded * bytes_of_codes(bits) : tile.slabs * sizeof(Slab)));
#pragma unroll
        for (int slab = 0; slab < kMaxSlabs; ++slab) {
          const bool is_peers = packed ? !decodes(tile, slab / 2, block) : shares && slab % kClusterSize != rank;
          if (slab >= tile.slabs || is_peers) continue;
          if (packed) {
            const int input = kB == Major::kDepth ? depth : columns[slab],
                      output = kB == Major::kDepth ? columns[slab] : depth;
            load_box<3>(codes_in(stage.b[slab], bits), params.b[0], {input / 8 * bits, output, tile.group}, landed);
          } else if (slab % 2 && up_is_apart) {  // With halves a tile starts with gates, and the slabs alternate.
            load_slab<kB>(stage.b[slab], params.b_up, columns[slab - 1], b_block, landed, shares, b_eviction);
          } else {
            load_slab<kB>(stage.b[slab], params.b[part], columns[slab], b_block, landed, shares, b_eviction);
          }
        }
#pragma unroll
        for (int slab = 0; slab < kConsumerGroups; ++slab) {
          if (slab < a_slabs) load_slab<kA>(stage.a(slab), params.a[part], tile.row0 + slab * kSlab, a_block, landed);
        }
      }
      __syncwarp();

      if (trims) {
        landed.wait(edges.full_parity());
        edges.advance();
        for (int slab = 0; slab < a_slabs; ++slab) trim_slab<kA>(stage.a(slab), begin, end);
        for (int slab = 0; slab < tile.slabs; ++slab) trim_slab<kB>(stage.b[slab], begin, end);
        fence_for_wgmma();
        __syncwarp();
        if (lane_index() == 0) shared.full[ring.slot()].arrive();
      }
    }
  }
  // The peer's last arrivals can queue behind its results, and must land before this CTA ends.
  for (int stage = 0; stage < ring.size(); ++stage, ring.advance()) shared.empty[ring.slot()].wait(ring.empty_parity());
}

}  // namespace moefuse::cuda::sm90
