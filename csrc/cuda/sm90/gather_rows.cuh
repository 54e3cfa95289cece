// The two warps that gather A by cp.async. A gathered row is a line of a slab: one of the tile's rows if A's depth is
// contiguous, one of the block's depths otherwise.
//
// A block leaves them about a thousand cycles, and beside wgmma a 64-bit product or a predicate takes dozens. So rows
// become 32-bit offsets once, and a line outside the group repeats one inside it: its results are dropped, or it meets
// the zeros of B's window.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

class RowSource {
 public:
  __device__ RowSource(const Problem& product, int64_t row_stride)
      : product_(product), row_chunks_(row_stride / kChunk) {}

  // The source row at a position in [begin, end), or at the nearest one.
  __device__ unsigned row(int position, int begin, int end) const {
    return product_.gather.index[min(max(position, begin), end - 1)];
  }

  // Of 32 lines, the one whose row this lane looks up: one of those that its 8 neighbours will copy.
  static __device__ int line() { return lane_index() % kLineChunks * kLinesAtOnce + lane_index() / kLineChunks; }

  // From 32 lanes' rows, gives each lane the offsets in chunks of the 8 that it copies from.
  __device__ void deal(unsigned row, unsigned* offsets) const {
    const unsigned offset = min(row, product_.gather.size - 1) * row_chunks_;
#pragma unroll
    for (int i = 0; i < kWarp / kLinesAtOnce; ++i) {
      offsets[i] = __shfl_sync(kAllLanes, offset, i, kLineChunks);
    }
  }

  // This lane's chunk of the first row, in a slab that starts at `column`.
  __device__ const uint4* chunk(int column) const {
    return settled(static_cast<const uint4*>(product_.a.data) +
                   (unsigned(column) / kChunk + lane_index() % kLineChunks));
  }

  static __device__ bool chunk_exists(int column, int width) {
    return column + lane_index() % kLineChunks * kChunk < width;
  }

 private:
  const Problem& product_;
  unsigned row_chunks_;
};

// Where this lane's copies go. The swizzle repeats after two of them.
class Destination {
 public:
  __device__ Destination(Slab& slab, int first_line) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = first_line + i * kLinesAtOnce + lane_index() / kLineChunks;
      address_[i] = settled(shared_address(&slab.at(line, lane_index() % kLineChunks)));
    }
  }

  __device__ uint32_t operator[](int copy) const { return address_[copy % 2] + copy / 2 * 2 * kWarp * sizeof(uint4); }

 private:
  uint32_t address_[2];
};

// A warp fills one slab, from the same 64 rows for every block.
__device__ __forceinline__ void gather_tile_rows(Shared& shared, const Problem& product, const Tile& tile,
                                                 StageRing& ring, int warp) {
  constexpr int kCopies = kSlab / kLinesAtOnce;
  const RowSource source(product, product.a.outer_stride);
  const int first = tile.row0 + warp * kSlab, lines = tile.row_end - first;
  unsigned offsets[kCopies];
  if (lines > 0) {
    const unsigned rows[] = {source.row(first + source.line(), tile.row_begin, tile.row_end),
                             source.row(first + kWarp + source.line(), tile.row_begin, tile.row_end)};
    source.deal(rows[0], offsets);
    source.deal(rows[1], offsets + kCopies / 2);
  }
  int depth = 0;
#pragma unroll 1
  for (; depth < tile.depth_end; depth += kBlockDepth, ring.advance()) {
    const uint4* from = source.chunk(depth);
    const bool exists = source.chunk_exists(depth, product.depth);
    const Destination to(shared.stage(ring).a(warp), 0);
    shared.empty[ring.slot()].wait(ring.empty_parity());
    if (lines >= kSlab) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) copy_chunk(to[i], from + offsets[i], exists);
    } else if (lines > 0) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i % 4 == 0 && i * kLinesAtOnce >= lines) break;
        copy_chunk(to[i], from + offsets[i], exists);
      }
    }
    shared.full[ring.slot()].arrive_after_copies();
  }
  // An extension comes by TMA, but its stages count these arrivals too.
#pragma unroll 1
  for (; depth < tile.blocks * kBlockDepth; depth += kBlockDepth, ring.advance()) {
    shared.empty[ring.slot()].wait(ring.empty_parity());
    shared.full[ring.slot()].arrive_after_copies();
  }
}

// A warp fills 32 lines of both slabs, from new rows for every block.
__device__ __forceinline__ void gather_tile_depths(Shared& shared, const Problem& product, const Tile& tile,
                                                   StageRing& ring, int warp) {
  constexpr int kCopies = kWarp / kLinesAtOnce;
  if (tile.blocks == 0) return;
  const RowSource source(product, product.a.depth_stride);
  const uint4* from = source.chunk(tile.row0);
  const bool exists[] = {source.chunk_exists(tile.row0, tile.row_end),
                         source.chunk_exists(tile.row0 + kSlab, tile.row_end)};
  int position = tile.depth0 + warp * kWarp + source.line();
  unsigned row = source.row(position, tile.depth_begin, tile.depth_end);
#pragma unroll 1
  for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
    unsigned offsets[kCopies];
    source.deal(row, offsets);
    position += kBlockDepth;
    row = source.row(position, tile.depth_begin, tile.depth_end);  // in flight until the next block
    const Destination to(shared.stage(ring).a(0), warp * kWarp);
    shared.empty[ring.slot()].wait(ring.empty_parity());
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint4* line = settled(from + offsets[i]);
#pragma unroll
      for (int slab = 0; slab < kConsumerGroups; ++slab) {
        copy_chunk_if(exists[slab], to[i] + slab * offsetof(Stage, second_a), line + slab * kLineChunks);
      }
    }
    shared.full[ring.slot()].arrive_after_copies();
  }
}

template <Major kA>
__device__ __forceinline__ void gather_rows(Shared& shared, const Params& params, int warp) {
  TileQueue::Position position;
  StageRing ring(params.tiling);
  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    if constexpr (kA == Major::kDepth) {
      gather_tile_rows(shared, params.product, tile, ring, warp);
    } else {
      gather_tile_depths(shared, params.product, tile, ring, warp);
    }
  }
  wait_for_all_copies();
}

}  // namespace moefuse::cuda::sm90
