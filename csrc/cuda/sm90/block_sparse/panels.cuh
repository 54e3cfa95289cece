// How the weight gradient's operands reach shared memory. A panel is a block's width of x or of grad, for 64 samples. A
// step loads the panels that a CTA's blocks need. Their number depends on the blocks, so shared memory is a ring of
// panels rather than of stages.
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/block_sparse/boxes.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kMostTimeSteps = 32;  // in one launch
constexpr int kLoadWarps = 4;

// As many as a CTA's accumulators hold.
MOEFUSE_INLINE constexpr int most_blocks(int size) {
  return kTileRows * kMaxSlabs * kSlab / (std::max(size, +kSlab) * size);
}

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

template <int kSize>
struct GradShared {
  using Panel = Box<kSlab * kSize>;
  static constexpr int kPanels = 28 * kSlab / kSize;
  static constexpr int kRing = kPanels - (kSize == kNarrow);  // A pair of panels may stick out of it.
  static constexpr int kBarriers = 32;                        // more than the steps that can be in flight

  Panel panels[kPanels];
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

// A CTA's blocks and panels, spread over the lanes of each warp: lane i stands for x of block i, and lane kGrad + i for
// its grad. Two blocks of 32 in one column make a pair, whose panels of x lie side by side. Other panels are shared by
// the blocks that need them.
struct Panels {
  static constexpr int kGrad = kWarp / 2;

  int block;         // -1 if there is none
  int feature;       // where the lane's panel starts
  int index;         // of that panel, within a step
  bool is_second;    // of a pair, in a lane of x
  unsigned leaders;  // the first lane of each panel

  __device__ Panels(const GradParams& params, bool pairs) {
    const BlockPlan& plan = params.plan;
    const int side = lane_index() / kGrad;
    block = find_block(params, lane_index() % kGrad);
    const BlockPlan::Place place = block < 0 ? BlockPlan::Place{-1, -1} : plan.places[block];
    const int line = side == 0 ? place.row : place.column;
    feature = within(line, side == 0 ? plan.rows.count : plan.columns.count) ? line * plan.size : 0;

    const int key = block < 0 ? -1 : pairs && side == 0 ? 2 * lane_index() : feature + side;
    const int leader = __ffs(__match_any_sync(kAllLanes, key)) - 1;
    leaders = __ballot_sync(kAllLanes, block >= 0 && leader == lane_index());
    index = count_below(leaders, leader);
    const unsigned column = __match_any_sync(kAllLanes, place.column);
    is_second = pairs && side == 0 && block >= 0 && index > 0 && count_below(column, lane_index()) % 2 == 1;
  }

  __device__ int count() const { return __popc(leaders); }

  static __device__ int count_below(unsigned lanes, int lane) { return __popc(lanes & ((1u << lane) - 1)); }
};

// Where the current step's panels lie.
template <int kSize>
struct PanelRing : Ring<GradShared<kSize>::kBarriers> {
  int first = 0;

  __device__ int place(int index) const {
    constexpr int kRing = GradShared<kSize>::kRing;
    return first + index < kRing ? first + index : first + index - kRing;
  }
  __device__ void advance(int panels) { ++this->count, first = place(panels); }
};

template <Major kMajor, int kSize>
__device__ __forceinline__ void load_panels(GradShared<kSize>& shared, const GradParams& params, const Panels& panels,
                                            int begin, int end, int warp) {
  constexpr int kTurns = 2 * most_blocks(kSize) / kLoadWarps;
  int sides[kTurns], features[kTurns], seconds[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int lane = __ffs(__ballot_sync(kAllLanes, panels.block >= 0 && panels.index == turn * kLoadWarps + warp)) - 1;
    sides[turn] = lane >= Panels::kGrad;
    features[turn] = __shfl_sync(kAllLanes, panels.feature, lane);
    seconds[turn] = kSize == kNarrow && __shfl_sync(kAllLanes, panels.is_second, lane);
  }

  PanelRing<kSize> ring;
  Ring<GradShared<kSize>::kBarriers> oldest;
  int room = shared.kRing, time = 0, time_begin = 0;  // `room` counts from the step's first panel.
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
        auto& panel = shared.panels[ring.place(index - seconds[turn]) + seconds[turn]];
        if (index == 0) full.expect(panels.count() * sizeof(panel));
#pragma unroll
        for (int slab = 0; slab < ceil_div(kSize, kSlab); ++slab) {
          load_slab<kMajor>(panel.slab(slab), params.maps[time][sides[turn]], features[turn] + slab * kSlab,
                            {(step - time_begin) * kBlockDepth, 0}, full);
        }
      }
      __syncwarp();
    }
  }
}

}  // namespace moefuse::cuda::sm90::block_sparse
