// The block-sparse weight gradient. A CTA takes a few consecutive blocks, in the order of the columns, through its
// share of the samples. All CTAs so have the same work however uneven the lines are, and they pass through the samples
// together, which keeps those in L2.
//
//   warps 0-3    load by TMA
//   warps 4-11   multiply
#pragma once

#include "cuda/sm90/block_sparse/panels.cuh"

namespace moefuse::cuda::sm90::block_sparse {

// The sums of one block of 64 or 128.
template <class T, Major kMajor, int kSize>
struct BlockSums {
  using Panel = typename GradShared<kSize>::Panel;
  static constexpr int kSlabs = kSize / kSlab;
  Accumulator<kSlabs> rows[kSlabs];

  __device__ __forceinline__ void multiply(Panel& x, Panel& grad, bool adds) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) rows[i].template multiply<T, kMajor, kMajor, kSlabs>(x.slab(i), grad.slab(), adds);
  }
};

// Those of a pair of blocks of 32, one above the other. Without a second block, the lower rows are of no use.
template <class T, Major kMajor>
struct BlockSums<T, kMajor, kNarrow> {
  using Panel = GradShared<kNarrow>::Panel;
  using Operand = Descriptor<kMajor, kMajor == Major::kDepth ? kSlab : kNarrow>;
  static constexpr int kSlabs = 1;
  NarrowSums rows[kSlabs];

  __device__ __forceinline__ void multiply(Panel& x, Panel& grad, bool adds) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kBlockDepth / 16; ++step)
      rows[0].multiply<T, kMajor, kMajor>(Operand(&x).at(step), Operand(&grad).at(step), adds || step > 0);
    cute::warpgroup_commit_batch();
  }
};

// Writes a warp's 16 rows of a block's sums, from `index` of `out` on.
template <class Out, int kCount>
__device__ __forceinline__ void write_sums(const GradParams& params, int64_t index, const float (&sums)[kCount]) {
  constexpr int kSize = 2 * kCount;
  Out* first = static_cast<Out*>(params.out.data) + index + (lane_index() / 4 * kSize + 2 * (lane_index() % 4));
  const auto offset = [](int i) { return i % 2 * 8 * kSize + i / 2 * 8; };
  constexpr int kBatch = 8;  // loads in flight
#pragma unroll
  for (int batch = 0; batch < kCount / 2; batch += kBatch) {
    Pack<Out, 2> earlier[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      earlier[i] = params.beta != 0 ? load<Out, 2>(first, offset(batch + i)) : Pack<Out, 2>{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* pair = sums + 2 * (batch + i);
      const float results[2] = {params.alpha * pair[0] + params.beta * earlier[i][0],
                                params.alpha * pair[1] + params.beta * earlier[i][1]};
      store(first, offset(batch + i), Pack<Out, 2>::round(results));
    }
  }
}

// The warpgroups take the blocks, or the pairs, in turn.
template <class T, Major kMajor, int kSize>
__device__ __forceinline__ void sum_blocks(GradShared<kSize>& shared, const GradParams& params, const Panels& panels,
                                           int steps, int warp) {
  using Sums = BlockSums<T, kMajor, kSize>;
  constexpr int kTurns = most_blocks(kSize) / kConsumerGroups;
  const unsigned firsts =
      __ballot_sync(kAllLanes, lane_index() < Panels::kGrad && panels.block >= 0 && !panels.is_second);
  const int turns = (__popc(firsts) + 1 - warp / 4) / kConsumerGroups;
  // Lane i has what turn i needs.
  const int first = __fns(firsts, 0, lane_index() % kTurns * kConsumerGroups + warp / 4 + 1);
  int x[kTurns], grad[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    const int lane = __shfl_sync(kAllLanes, first, i);
    x[i] = __shfl_sync(kAllLanes, panels.index, lane);
    grad[i] = __shfl_sync(kAllLanes, panels.index, lane + Panels::kGrad);
  }
  const int row = warp % 4 * 16, second = __shfl_down_sync(kAllLanes, panels.is_second ? panels.block : -1, 1);
  const int blocks = __shfl_sync(kAllLanes, row < kSize ? panels.block : second, first);

  Sums sums[kTurns];
  PanelRing<kSize> ring;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance(panels.count())) {
    shared.full[ring.slot()].wait(ring.full_parity());
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (i >= turns) break;
      sums[i].multiply(shared.panels[ring.place(x[i])], shared.panels[ring.place(grad[i])], step > 0);
    }
#pragma unroll
    for (int i = 0; i < kTurns * Sums::kSlabs; ++i) sums[i / Sums::kSlabs].rows[i % Sums::kSlabs].wait();
    if (lane_index() == 0) shared.empty[ring.slot()].arrive();
  }

#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    const int block = __shfl_sync(kAllLanes, blocks, i);
    if (i >= turns || block < 0) continue;
#pragma unroll
    for (int slab = 0; slab < Sums::kSlabs; ++slab) {
      const int64_t index =
          ((int64_t{blockIdx.y} * params.plan.blocks + block) * kSize + slab * kSlab + row % kSize) * kSize;
      const auto& values = sums[i].rows[slab].value;
      params.out.dtype == DType::kFloat32 ? write_sums<float>(params, index, values)
                                          : write_sums<T>(params, index, values);
    }
  }
}

// The grid's second axis splits the samples.
template <class T, Major kMajor, int kSize>
__global__ __launch_bounds__(kThreads, 1) void sparse_weight_grad(const __grid_constant__ GradParams params) {
  extern __shared__ Slab grad_memory[];
  auto& shared = reinterpret_cast<GradShared<kSize>&>(grad_memory);
  const int warp = uniform(threadIdx.x / kWarp);

  if (threadIdx.x < shared.kBarriers) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumerWarps);
    Barrier::publish();
  }
  __syncthreads();
  await_inputs();

  const Panels panels(params, kSize == kNarrow);
  const int share = ceil_div(params.steps, gridDim.y), begin = blockIdx.y * share;
  const int end = min(begin + share, params.steps);
  if (panels.count() == 0 || begin >= end) return;
  if (warp >= kLoadWarps) return sum_blocks<T, kMajor>(shared, params, panels, end - begin, warp - kLoadWarps);
  if (warp < panels.count()) load_panels<kMajor>(shared, params, panels, begin, end, warp);
}

}  // namespace moefuse::cuda::sm90::block_sparse
