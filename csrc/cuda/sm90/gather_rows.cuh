// The warps that gather A by cp.async, one slab each. A gathered row is a line of the slab: one of the tile's rows if
// A's depth is contiguous, one of the block's depths otherwise.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

constexpr int kCopies = kSlab / kLinesAtOnce;  // of each lane, for one slab

// The source rows of 64 lines, two in each lane; -1 for a line of zeros.
struct Lines {
  int row[2];

  __device__ Lines(const Gather& gather, int first, int begin, int end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = first + half * kWarp + lane_index();
      row[half] = position >= begin && position < end ? gather.index[position] : -1;
    }
  }

  // Gives each lane the rows that it copies from.
  __device__ void deal(int (&rows)[kCopies]) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int line = i * kLinesAtOnce;
      rows[i] = __shfl_sync(kAllLanes, row[line / kWarp], line % kWarp + lane_index() / kLineChunks);
    }
  }
};

// Copies the rows' values from column `first` on. The source has `width` columns, a multiple of kChunk.
__device__ __forceinline__ void gather_slab(Slab& slab, const Product& product, uint32_t row_bytes,
                                            const int (&rows)[kCopies], int first, int width) {
  const int chunk = lane_index() % kLineChunks, column = first + chunk * kChunk;
  const uint16_t* source = static_cast<const uint16_t*>(product.a.data) + column;
  const int size = column < width ? product.gather.size : 0;
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const void* from;  // Left to itself, the compiler keeps every row's offset in two registers, and spills.
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(rows[i]), "r"(row_bytes), "l"(source));
    copy_chunk(slab.at(lane_index() / kLineChunks, chunk, i * kLinesAtOnce), from, within(rows[i], size));
  }
}

template <Major kA>
__device__ __forceinline__ void gather_rows(Shared& shared, const Params& params, int slab) {
  const Product& product = params.product;
  constexpr bool kByRows = kA == Major::kDepth;
  const uint32_t row_bytes = (kByRows ? product.a.outer_stride : product.a.depth_stride) * sizeof(uint16_t);
  TileQueue::Position position;
  Ring<kStages> ring;

  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    const int row0 = tile.row0 + slab * kSlab;
    const auto lines_at = [&](int depth) { return Lines(product.gather, depth, tile.depth_begin, tile.depth_end); };
    Lines lines = kByRows ? Lines(product.gather, row0, tile.row_begin, tile.row_end) : lines_at(tile.depth0);
    int rows[kCopies];
    if constexpr (kByRows) lines.deal(rows);
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
      const int depth = tile.depth0 + block * kBlockDepth;
      if constexpr (!kByRows) {
        lines.deal(rows);
        lines = lines_at(depth + kBlockDepth);  // in flight until the next block
      }
      shared.empty[ring.slot()].wait(ring.empty_parity());
      if (row0 < tile.row_end) {
        gather_slab(shared.stages[ring.slot()].a[slab], product, row_bytes, rows, kByRows ? depth : row0,
                    kByRows ? product.depth : product.rows);
      }
      shared.full[ring.slot()].arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moefuse::cuda::sm90
