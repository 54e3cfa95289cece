// The warp that loads operands through TMA: B, shared with the other CTA where it can be, and A unless it is gathered.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

// Where a block lies in an operand's tensor map; see params.cu for the two kinds.
struct BlockPlace {
  int depth, layer;

  template <Major kMajor>
  __device__ int4 corner(int outer) const {
    return {kMajor == Major::kDepth ? depth : outer, kMajor == Major::kDepth ? outer : depth, layer, 0};
  }
};

// What the stages are filled with.
enum class Feed {
  kHalves,  // 16-bit operands
  kPacked,  // the same, but B as packed codes in the middle of its slabs
  kFp8,     // E4M3 codes in pairs; where the groups split the depth, each block of it is a layer
};

template <Major kMajor>
__device__ __forceinline__ void load_slab(Slab& slab, const CUtensorMap& map, int outer, BlockPlace block,
                                          Barrier& barrier, bool to_both = false) {
  load_box<3>(&slab, map, block.corner<kMajor>(outer), barrier, Eviction::kNormal, to_both);
}

// A slab's worth of codes, and where they land: so that each half of them lies in the half that it is decoded to.
__device__ __forceinline__ int bytes_of_codes(int bits) { return kSlab * kSlab / 8 * bits; }
__device__ __forceinline__ int codes_offset(int bits) { return (sizeof(Slab) - bytes_of_codes(bits)) / 2; }

// Where a pair of tiles shares B, each CTA fetches every other slab of it for both.
__device__ __forceinline__ int own_slab(bool shares, int i) { return shares ? kClusterSize * i + cluster_rank() : i; }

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

// Consecutive blocks of a tile that are loaded alike. Beside wgmma, making these choices anew for each block would take
// about as long as multiplying it.
template <Feed kFeed, Major kA, Major kB>
class Run {
 public:
  // From `depth` on, in a part that ends at `part_end`. Part 0 is the product's own, and its extensions follow.
  __device__ __forceinline__ Run(const Params& params, const Tile& tile, int part, int depth, int part_end)
      : begin_(tile.depth_begin - depth), end_(part_end - depth), row0_(tile.row0), all_b_slabs_(tile.slabs) {
    const Product& product = params.product;
    const bool by_depth = product.split == Split::kDepth, packed = kFeed == Feed::kPacked && part == 0;
    blocks_ = begin_ > 0 ? 1 : max(end_ / kBlockDepth, 1);

    // Windows cut a group's first block for free, but only across lines. Otherwise its end blocks are trimmed by hand.
    constexpr bool kHasWindows = kA == Major::kOuter && kB == Major::kOuter;
    trims_ = kFeed == Feed::kHalves && !kHasWindows && by_depth && (begin_ > 0 || end_ < kBlockDepth);
    b_ = {{depth, by_depth ? 0 : tile.group}, {kBlockDepth, 0}};
    if (kHasWindows && by_depth) b_ = {{-max(begin_, 0), max(depth, tile.depth_begin)}, {0, kBlockDepth}};
    if (kFeed == Feed::kFp8 && by_depth) b_ = {{0, depth / kBlockDepth}, {0, 1}};
    a_ = b_;
    if (product.split == Split::kRows) a_.place.layer = 0;

    a_map_ = &params.a[part];
    a_slabs_ = product.gather.index && part == 0 ? 0 : ceil_div(tile.row_end - tile.row0, kSlab);
    const bool shares = tile.shares_b && !trims_;
    multicasts_ = shares && !packed;  // Codes are decoded first.
    first_b_ = own_slab(shares, 0) * sizeof(Slab), b_stride_ = sizeof(Slab) << shares;
    b_slabs_ = (tile.slabs - own_slab(shares, 0) + shares) >> shares;
    bytes_ =
        a_slabs_ * sizeof(Slab) + (packed ? b_slabs_ * bytes_of_codes(params.code_bits) : tile.slabs * sizeof(Slab));

    // With halves a tile starts with gates, and the slabs alternate. A map of codes counts in bytes.
    const bool up_is_apart = kFeed == Feed::kHalves && kA == Major::kDepth && product.b_up && part == 0;
#pragma unroll
    for (int i = 0; i < kMaxSlabs; ++i) {
      const int slab = own_slab(shares, i), is_apart = up_is_apart & slab;
      if (i < 2) b_maps_[i] = is_apart ? &params.b_up : &params.b[part];
      columns_[i] = product.columns.stored(tile.column0 + (slab - is_apart) * kSlab);
      if (packed && kB == Major::kOuter) columns_[i] = columns_[i] / 8 * params.code_bits;
    }
    if (packed) first_b_ += codes_offset(params.code_bits);
    if (packed && kB == Major::kDepth) b_ = {{depth / 8 * params.code_bits, tile.group}, {8 * params.code_bits, 0}};
  }

  __device__ int blocks() const { return blocks_; }

  __device__ __forceinline__ void load(Shared& shared, const Params& params, StageRing ring, Ring<1>& edges) {
    const Eviction eviction = params.streams_b ? Eviction::kFirst : Eviction::kNormal;
    const StageRing first = ring;
#pragma unroll 1
    for (int block = 0; block < blocks_; ++block, ring.advance(), a_.advance(), b_.advance()) {
      Stage& stage = shared.stage(ring);
      Barrier& landed = trims_ ? shared.edge : shared.full[ring.slot()];
      shared.empty[ring.slot()].wait(ring.empty_parity());
      if (elect_one()) {
        landed.expect(bytes_);
        const auto load_b = [&](int most, bool to_both) {
#pragma unroll
          for (int i = 0; i < most && i < b_slabs_; ++i) {
            load_box<3>(reinterpret_cast<char*>(stage.b) + first_b_ + i * b_stride_, *b_maps_[i % 2],
                        b_.place.template corner<kB>(columns_[i]), landed, eviction, to_both);
          }
        };
        multicasts_ ? load_b(kMaxSlabs / kClusterSize, true) : load_b(kMaxSlabs, false);
#pragma unroll
        for (int i = 0; i < kConsumerGroups && i < a_slabs_; ++i)
          load_slab<kA>(stage.a(i), *a_map_, row0_ + i * kSlab, a_.place, landed);
      }
      __syncwarp();
    }
    if (trims_) trim(shared, first, edges);
  }

 private:
  struct Walker {
    BlockPlace place, step;

    __device__ void advance() { place.depth += step.depth, place.layer += step.layer; }
  };

  // The run is one block.
  __device__ __forceinline__ void trim(Shared& shared, StageRing ring, Ring<1>& edges) const {
    Stage& stage = shared.stage(ring);
    shared.edge.wait(edges.full_parity());
    edges.advance();
    for (int slab = 0; slab < a_slabs_; ++slab) trim_slab<kA>(stage.a(slab), begin_, end_);
    for (int slab = 0; slab < all_b_slabs_; ++slab) trim_slab<kB>(stage.b[slab], begin_, end_);
    fence_for_wgmma();
    __syncwarp();
    if (lane_index() == 0) shared.full[ring.slot()].arrive();
  }

  const int begin_, end_;  // of the group, from the first block on
  const int row0_, all_b_slabs_;
  int blocks_;
  const CUtensorMap *a_map_, *b_maps_[2];
  Walker a_, b_;
  int a_slabs_, b_slabs_;        // that this CTA fetches
  int columns_[kMaxSlabs];       // of those of B
  unsigned first_b_, b_stride_;  // in bytes, where they land
  int bytes_;                    // that land in this CTA
  bool trims_, multicasts_;
};

template <Feed kFeed, Major kA, Major kB>
__device__ __forceinline__ void load_tiles(Shared& shared, const Params& params) {
  TileQueue::Position position;
  StageRing ring(params.tiling);
  Ring<1> edges;

  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    int part = 0, depth = tile.depth0, part_end = tile.depth_end;
#pragma unroll 1
    for (int block = 0; block < tile.blocks;) {
      while (kA == Major::kDepth && depth >= part_end) depth = 0, part_end = params.product.extensions[part++].depth;
      Run<kFeed, kA, kB> run(params, tile, part, depth, part_end);
      run.load(shared, params, ring, edges);
      ring.advance(run.blocks());
      block += run.blocks(), depth += run.blocks() * kBlockDepth;
    }
  }
  // The peer's last arrivals can queue behind its results, and must land before this CTA ends.
  for (int stage = 0; stage < ring.size(); ++stage, ring.advance()) shared.empty[ring.slot()].wait(ring.empty_parity());
}

}  // namespace moefuse::cuda::sm90
