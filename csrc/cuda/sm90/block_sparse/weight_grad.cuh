// The block-sparse weight gradient. A CTA takes a few consecutive blocks, in the order of the columns, through its
// share of the samples. All CTAs so have the same work however uneven the lines are, and they pass through the samples
// together, which keeps those in L2.
//
//   warps 0-3    load by TMA
//   warps 4-11   multiply
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/block_sparse/panels.cuh"

namespace moefuse::cuda::sm90::block_sparse {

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
    const int64_t row = (int64_t{blockIdx.y} * params.plan.blocks + blocks[i]) * kSize + warp % 4 * 16;
#pragma unroll
    for (int slab = 0; slab < kWidth; ++slab) {
      const int64_t index = (row + slab * kSlab) * kSize;
      if (params.out.dtype == DType::kFloat32) {
        write_sums<float>(params, index, sums[i][slab].value);
      } else {
        write_sums<T>(params, index, sums[i][slab].value);
      }
    }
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
