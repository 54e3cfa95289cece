// How the weight gradient's operands reach shared memory. A panel is a block's width of x or of grad, for 64 samples. A
// step loads the panels that a CTA's blocks need. Their number depends on the blocks, so shared memory is a ring of
// panels rather than of stages.
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kMostTimeSteps = 32;  // in one launch
constexpr int kLoadWarps = 4;

// As many as a CTA's accumulators hold.
MOEFUSE_INLINE constexpr int most_blocks(int size) { return kTileRows * kMaxSlabs * kSlab / (size * size); }

// The blocks whose gates are open, in the order of the columns.
struct OpenBlocks {
  int* blocks;
  int* count;
};

struct GradParams {
  BlockPlan plan;
  OpenBlocks open;  // null if all blocks are wanted
  int wave;         // how many CTAs of one split run at a time
  Floats out;  // [splits, blocks, size, size], fp32 or of the operands' type, becomes alpha · the sums + beta · out
  float alpha, beta;
  int blocks;                           // for each CTA
  int steps;                            // in all
  int ends[kMostTimeSteps];             // of each time step, in steps
  CUtensorMap maps[kMostTimeSteps][2];  // x and grad
};

struct GradShared {
  static constexpr int kSlabs = 28;
  static constexpr int kBarriers = 16;  // more than the steps that can be in flight

  Slab slabs[kSlabs];
  Barrier full[kBarriers], empty[kBarriers];
};

// This CTA's block number `index`, or -1. Open blocks take as few waves as they can, and spread evenly over those.
__device__ __forceinline__ int find_block(const GradParams& params, int index) {
  int count = params.plan.blocks, share = params.blocks;
  if (params.open.blocks) {
    count = *params.open.count;
    share = ceil_div(count, min(round_up(ceil_div(max(count, 1), share), params.wave), int(gridDim.x)));
  }
  const int entry = blockIdx.x * share + index;
  if (index >= share || entry >= count) return -1;
  const int block = params.open.blocks ? params.open.blocks[entry] : params.plan.columns.entries[entry].block;
  return within(block, params.plan.blocks) ? block : -1;
}

// A CTA's blocks and panels, spread over the lanes of each warp. Lanes 2i and 2i + 1 stand for x and grad of block i.
struct Panels {
  int block;         // -1 if there is none
  int feature;       // where the lane's panel starts
  int index;         // of that panel, within a step
  unsigned leaders;  // the first lane of each panel

  __device__ explicit Panels(const GradParams& params) {
    const BlockPlan& plan = params.plan;
    const int side = lane_index() % 2;
    block = find_block(params, lane_index() / 2);
    const int line = block < 0 ? 0 : side == 0 ? plan.places[block].row : plan.places[block].column;
    feature = within(line, side == 0 ? plan.rows.count : plan.columns.count) ? line * plan.size : 0;
    const int leader = __ffs(__match_any_sync(kAllLanes, block < 0 ? -1 : feature + side)) - 1;
    leaders = __ballot_sync(kAllLanes, block >= 0 && leader == lane_index());
    index = __popc(leaders & ((1u << leader) - 1));
  }

  __device__ int count() const { return __popc(leaders); }
};

// Where the current step's panels lie.
template <int kWidth>
struct PanelRing : Ring<GradShared::kBarriers> {
  static constexpr int kSize = GradShared::kSlabs / kWidth;
  int first = 0;

  static __device__ int wrapped(int place) { return place < kSize ? place : place - kSize; }
  __device__ Slab* panel(GradShared& shared, int index) const { return shared.slabs + wrapped(first + index) * kWidth; }
  __device__ void advance(int panels) { Ring::advance(), first = wrapped(first + panels); }
};

template <Major kMajor, int kWidth>
__device__ __forceinline__ void load_panels(GradShared& shared, const GradParams& params, const Panels& panels,
                                            int begin, int end, int warp) {
  constexpr int kTurns = 2 * most_blocks(kWidth * kSlab) / kLoadWarps;
  int sides[kTurns], features[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int lane = __ffs(__ballot_sync(kAllLanes, panels.block >= 0 && panels.index == turn * kLoadWarps + warp)) - 1;
    sides[turn] = lane & 1;
    features[turn] = __shfl_sync(kAllLanes, panels.feature, lane);
  }

  PanelRing<kWidth> ring;
  Ring<GradShared::kBarriers> oldest;
  int room = ring.kSize, time = 0, time_begin = 0;  // `room` counts from the step's first panel.
#pragma unroll 1
  for (int step = begin; step < end; ++step, ring.advance(panels.count()), room -= panels.count()) {
    while (step >= params.ends[time]) time_begin = params.ends[time++];
    Barrier& full = shared.full[ring.slot()];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int index = turn * kLoadWarps + warp;
      if (index >= panels.count()) break;
      for (; index >= room; room += panels.count(), oldest.advance())
        shared.empty[oldest.slot()].wait(oldest.full_parity());
      if (elect_one()) {
        if (index == 0) full.expect(panels.count() * kWidth * sizeof(Slab));
#pragma unroll
        for (int slab = 0; slab < kWidth; ++slab) {
          load_slab<kMajor>(ring.panel(shared, index)[slab], params.maps[time][sides[turn]],
                            features[turn] + slab * kSlab, {(step - time_begin) * kBlockDepth, 0}, full);
        }
      }
      __syncwarp();
    }
  }
}

}  // namespace moefuse::cuda::sm90::block_sparse
