// The block-sparse weight gradient. A CTA takes a few consecutive blocks, in the order of the columns, through its
// share of the samples. All CTAs so have the same work however uneven the lines are, and they pass through the samples
// together, which keeps those in L2.
//
// A panel is a block's width of x or of grad, for 64 samples. A step loads each panel that the blocks need once. Their
// number depends on the blocks, so shared memory is a ring of panels rather than of stages.
//
//   warps 0-3    load by TMA
//   warps 4-11   multiply
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kMostTimeSteps = 32;  // in one launch
constexpr int kLoadWarps = 4;

// As many as the accumulators hold.
MOEFUSE_INLINE constexpr int most_blocks(int size) { return kTileRows * kMaxSlabs * kSlab / (size * size); }

// The blocks whose gates are open, in the order of the columns.
struct OpenBlocks {
  int* blocks;
  int* count;
};

struct GradParams {
  BlockPlan plan;
  OpenBlocks open;                      // null if all blocks are wanted
  int wave;                             // how many CTAs of one split run at a time
  float* partial;                       // [splits, blocks, size, size]
  bool adds;                            // onto what an earlier launch left there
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

// Writes 64 rows of a block's sums.
template <int kWidth>
__device__ __forceinline__ void write_sums(float* rows, const Accumulator<kWidth>& sums, bool adds, int warp) {
  constexpr int kSize = kWidth * kSlab;
  float* first = rows + (warp % 4 * 16 + lane_index() / 4) * kSize + 2 * (lane_index() % 4);
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    auto& place = *reinterpret_cast<float2*>(first + i % 2 * 8 * kSize + i / 2 * 8);
    const float2 earlier = adds ? place : float2{};
    place = {earlier.x + sums.value[2 * i], earlier.y + sums.value[2 * i + 1]};
  }
}

// The warpgroups take the blocks in turn.
template <class T, Major kMajor, int kWidth>
__device__ __forceinline__ void sum_blocks(GradShared& shared, const GradParams& params, const Panels& panels,
                                           int steps, int warp) {
  constexpr int kSize = kWidth * kSlab, kBlocks = most_blocks(kSize) / kConsumerGroups;
  int blocks[kBlocks], x[kBlocks], grad[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const int lane = 2 * (i * kConsumerGroups + warp / 4);
    blocks[i] = __shfl_sync(kAllLanes, panels.block, lane);
    x[i] = __shfl_sync(kAllLanes, panels.index, lane);
    grad[i] = __shfl_sync(kAllLanes, panels.index, lane + 1);
  }

  Accumulator<kWidth> sums[kBlocks][kWidth];
  PanelRing<kWidth> ring;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance(panels.count())) {
    shared.full[ring.slot()].wait(ring.full_parity());
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (blocks[i] < 0) continue;
#pragma unroll
      for (int slab = 0; slab < kWidth; ++slab) {
        sums[i][slab].template multiply<T, kMajor, kMajor, kWidth>(ring.panel(shared, x[i])[slab],
                                                                   *ring.panel(shared, grad[i]), step > 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kBlocks * kWidth; ++i) sums[i / kWidth][i % kWidth].wait();
    if (lane_index() == 0) shared.empty[ring.slot()].arrive();
  }

#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    if (blocks[i] < 0) continue;
    float* block = params.partial + (int64_t{blockIdx.y} * params.plan.blocks + blocks[i]) * kSize * kSize;
#pragma unroll
    for (int slab = 0; slab < kWidth; ++slab)
      write_sums(block + slab * kSlab * kSize, sums[i][slab], params.adds, warp);
  }
}

// Blocks are kWidth slabs wide. The grid's second axis splits the samples.
template <class T, Major kMajor, int kWidth>
__global__ __launch_bounds__(kThreads, 1) void sparse_weight_grad(const __grid_constant__ GradParams params) {
  extern __shared__ GradShared grad_memory[];
  GradShared& shared = grad_memory[0];
  const int warp = uniform(threadIdx.x / kWarp);

  if (threadIdx.x < GradShared::kBarriers) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumerWarps);
    Barrier::publish();
  }
  __syncthreads();
  await_inputs();

  const Panels panels(params);
  const int share = ceil_div(params.steps, gridDim.y), begin = blockIdx.y * share,
            end = min(begin + share, params.steps);
  if (panels.count() == 0 || begin >= end) return;
  if (warp >= kLoadWarps) return sum_blocks<T, kMajor, kWidth>(shared, params, panels, end - begin, warp - kLoadWarps);
  if (warp < panels.count()) load_panels<kMajor, kWidth>(shared, params, panels, begin, end, warp);
}

}  // namespace moefuse::cuda::sm90::block_sparse
