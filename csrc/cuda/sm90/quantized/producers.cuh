// The warps that find tiles and fill stages. A block can be due every 400 cycles, in which a lone warp gets through few
// instructions, so the weights and the rows each have their own.
#pragma once

#include "cuda/sm90/gather_rows.cuh"
#include "cuda/sm90/quantized/pipeline.cuh"

namespace moefuse::cuda::sm90::quantized {

// Where the CTAs share the weights, each fetches one half for both.
__device__ __forceinline__ void load_weights(Shared& shared, const Params& params) {
  const QuantizedWeights& w = params.product.w;
  const bool transposed = params.product.transposed;
  const int half_bytes = (params.scales_start - params.weights_start) / 2;
  const int factor_bytes = (params.offsets_start - params.scales_start) * (!!w.scale + !!w.offset);
  const int factor_period = transposed ? params.block_depth : w.span;
  TileQueue::Position position;
  Stages stages(shared, params);

  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    const int own = tile.shares_b ? cluster_rank() : 0, end = stages.blocks(tile) * params.block_depth;
    Spot at = transposed ? Spot{tile.column0, 0} : Spot{0, tile.column0 / 8 * w.bits};
    at = {at.line + own * params.second_half.line, at.byte + own * params.second_half.byte};
    int4 factors_at = {transposed ? 0 : tile.column0, transposed ? tile.column0 / w.span : 0, 0, tile.group};
    int factors_due = params.spans > 0 ? 0 : end;

#pragma unroll 1
    for (int depth = 0; depth < end; stages.advance()) {
      depth += params.block_depth;
      const bool has_factors = factors_due < depth;
      uint8_t* stage = stages.wait_until_empty();
      if (elect_one()) {
        const auto load_half = [&](int half, Spot from, bool to_both) {
          const int4 corner = {from.byte & ((1 << w.panel_shift) - 1), from.line, from.byte >> w.panel_shift,
                               tile.group};
          load_box<4>(stage + params.weights_start + half * half_bytes, params.w, corner, stages.full(), params.eviction,
                   to_both);
        };
        stages.full().expect(2 * half_bytes + (has_factors ? factor_bytes : 0));
        if (tile.shares_b) {
          load_half(own, at, true);
        } else {
          load_half(0, at, false);
          load_half(1, {at.line + params.second_half.line, at.byte + params.second_half.byte}, false);
        }
        if (has_factors && w.scale) load_box<4>(stage + params.scales_start, params.scale, factors_at, stages.full());
        if (has_factors && w.offset) load_box<4>(stage + params.offsets_start, params.offset, factors_at, stages.full());
      }
      __syncwarp();
      at = {at.line + params.next_block.line, at.byte + params.next_block.byte};
#pragma unroll 1
      for (; factors_due < depth; factors_due += factor_period)
        transposed ? factors_at.x += factor_period : ++factors_at.y;
    }
  }
  // The peer's last arrivals can queue behind its results, and must land before this CTA ends.
  for (int stage = 0; stage < params.stages; ++stage, stages.advance()) stages.wait_until_empty();
}

__device__ __forceinline__ void load_rows(Shared& shared, const Params& params) {
  const int box_rows = params.tiling.rows / kBoxes, box_bytes = box_rows * kLineBytes;
  TileQueue::Position position;
  Stages stages(shared, params);
  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    const int boxes = ceil_div(tile.row_end - tile.row0, box_rows);
#pragma unroll 1
    for (int block = 0; block < stages.blocks(tile); ++block, stages.advance()) {
      uint8_t* stage = stages.wait_until_empty();
      if (elect_one()) {
        stages.full().expect(params.lines * boxes * box_bytes);
#pragma unroll 1
        for (int line = 0; line < params.lines; ++line) {
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            if (box >= boxes) break;
            const int4 corner = {(block * params.lines + line) * kLineBytes, tile.row0 + box * box_rows, 0, 0};
            load_box<4>(stage + (line * kBoxes + box) * box_bytes, params.a, corner, stages.full());
          }
        }
      }
      __syncwarp();
    }
  }
}

// A warp gathers 64 of the tile's rows. RowSource counts in 16-bit values, so an int8 row has half as many.
__device__ __forceinline__ void gather_rows(Shared& shared, const Params& params, int warp) {
  constexpr int kCopies = kSlab / kLinesAtOnce;
  const QuantizedProduct& product = params.product;
  const RowSource source(product, product.a.outer_stride >> product.integer);
  TileQueue::Position position;
  Stages stages(shared, params);
  for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position)) {
    const int first = tile.row0 + warp * kSlab, rows = tile.row_end - first;
    unsigned offsets[kCopies] = {};
    if (rows > 0) {
      source.deal(source.row(first + source.line(), first, tile.row_end), offsets);
      source.deal(source.row(first + kWarp + source.line(), first, tile.row_end), offsets + kCopies / 2);
    }
#pragma unroll 1
    for (int block = 0; block < stages.blocks(tile); ++block, stages.advance()) {
      uint8_t* lines = stages.wait_until_empty();
#pragma unroll 1
      for (int line = block * params.lines; line < (block + 1) * params.lines; ++line) {
        const uint4* from = source.chunk(line * kSlab);
        const bool exists = source.chunk_exists(line * kSlab, product.depth >> product.integer);
        const Destination to(reinterpret_cast<Slab*>(lines)[warp], 0);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (rows > half * kWarp) {
#pragma unroll
            for (int i = 0; i < kCopies / 2; ++i)
              copy_chunk(to[half * kCopies / 2 + i], from + offsets[half * kCopies / 2 + i], exists);
          }
        }
        lines += params.tiling.rows * kLineBytes;
      }
      stages.full().arrive_after_copies();
    }
  }
  wait_for_all_copies();
}

}  // namespace moefuse::cuda::sm90::quantized
