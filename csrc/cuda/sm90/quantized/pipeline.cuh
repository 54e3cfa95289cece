// What the warps of a CTA share: a ring of stages, the queue of tiles, and the epilogue's staging.
//
// A stage is one block of the depth: one or two 128-byte lines for each of the tile's rows, the weights as they are
// stored, and any scales and offsets. Its size depends on the mode, and so does the number of stages.
#pragma once

#include "common/quantized.h"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90::quantized {

constexpr int kTileColumns = kMaxSlabs * kSlab;
constexpr int kGroupColumns = kTileColumns / kConsumerGroups;  // Warpgroups divide the columns, and share the rows.
constexpr int kWarpColumns = kTileColumns / kConsumerWarps;
constexpr int kLineBytes = 128;
constexpr int kSteps = 4;  // of wgmma along a line
constexpr int kBoxes = 4;  // copies that bring a full tile's rows
constexpr int kLowRows = kTileRows / 2;
constexpr int kMostStages = 12;
constexpr int kRingBytes = 204 * 1024;

// A stage costs every warp a fixed number of instructions, which 8 KB of weights would not pay for.
MOEFUSE_INLINE constexpr int lines_in_stage(int input_bytes, int bits, bool transposed) {
  return input_bytes == 2 && bits == 4 && !transposed ? 2 : 1;
}

// The weights in a stage: pieces side by side, whose lines have 32, 64 or 128 bytes and TMA's swizzle for that length.
struct WeightTile {
  int lines, line_shift, pieces;

  MOEFUSE_INLINE int piece_bytes() const { return lines << line_shift; }

  __device__ uint32_t offset(int line, int byte) const {
    const int mask = (1 << line_shift) - 1, plain = line << line_shift | (byte & mask);
    return (byte >> line_shift) * piece_bytes() + (plain ^ (plain >> 3 & mask & ~15));
  }
};

// A place in w, or a distance.
struct Spot {
  int line, byte;
};

struct Params {
  CUtensorMap a, w, scale, offset;
  QuantizedProduct product;
  Tiling tiling;
  int block_depth, blocks;
  int lines;  // of each row in a stage. All first lines come before the second ones.

  WeightTile weights;
  Spot next_block, second_half;  // A block's weights come in two copies.
  Eviction eviction;

  // A stage has the scales of `spans` spans, `span_width` for each, and then as many offsets. Those of w as it is come
  // with the block in which their span starts. With no spans, the epilogue applies the scales.
  int spans, span_width;
  bool one_scale_per_line;  // and column, and no offset

  int weights_start, scales_start, offsets_start, stage_bytes, stages;
  int* tickets;  // a counter, if tiles go to whichever cluster is free

  __device__ void prefetch_maps() const {
    if (!product.gather.index) prefetch_map(a);
    prefetch_map(w);
  }
};

// Rows of a tile wait here, a few at a time, for the epilogue.
struct Staging {
  static constexpr int kRows = 16;

  struct Description {
    uint32_t word[3];  // room for any epilogue's Row
  };
  struct alignas(16) Row {
    Description description;
    float input_scale;
  };

  uint32_t sums[kRows][kGroupColumns + 4];  // The padding spreads the rows over the banks.
  Row rows[kTileRows];
  float scale[kGroupColumns], bias[kGroupColumns];
};

struct Shared {
  alignas(1024) uint8_t ring[kRingBytes];
  Staging staging[kConsumerGroups];
  Barrier full[kMostStages], empty[kMostStages];
  TileQueue queue;

  __device__ void init(bool gathers) {
    for (int stage = 0; stage < kMostStages; ++stage) {
      full[stage].init(1 + (gathers ? kGatherWarps * kWarp : 1));
      empty[stage].init(kClusterSize * kConsumerWarps);  // Weights may land in both CTAs.
    }
    queue.init(kConsumerWarps + 1 + (gathers ? kGatherWarps : 1));
    Barrier::publish();
  }
};

static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a CTA can have");

// One warp's position in the ring.
class Stages {
 public:
  __device__ Stages(Shared& shared, const Params& params) : shared_(shared), params_(params) {}

  __device__ int blocks(const Tile& tile) const { return tile.blocks > 0 ? params_.blocks : 0; }
  __device__ Barrier& full() const { return shared_.full[slot_]; }
  __device__ Barrier& empty() const { return shared_.empty[slot_]; }

  __device__ uint8_t* wait_until_empty() const { return after(empty(), parity_ ^ 1); }
  __device__ const uint8_t* wait_until_full() const { return after(full(), parity_); }

  __device__ void advance() {
    slot_ = slot_ + 1 < params_.stages ? slot_ + 1 : 0;
    parity_ ^= slot_ == 0;
  }

  static __device__ void release(Barrier& empty) {
    if (lane_index() < kClusterSize) empty.arrive_at(lane_index());
  }

 private:
  __device__ uint8_t* after(Barrier& barrier, int parity) const {
    barrier.wait(parity);
    return shared_.ring + slot_ * params_.stage_bytes;
  }

  Shared& shared_;
  const Params& params_;
  int slot_ = 0, parity_ = 0;
};

}  // namespace moefuse::cuda::sm90::quantized
