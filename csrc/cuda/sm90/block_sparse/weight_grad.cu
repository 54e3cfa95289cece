// The host's decisions for a block-sparse weight gradient: whether it runs here, and how the CTAs share it.
#include "common/overrides.h"
#include "cuda/block_sparse/finish.h"
#include "cuda/sm90/block_sparse/features.cuh"
#include "cuda/sm90/block_sparse/kernels.h"
#include "cuda/sm90/block_sparse/select.cuh"
#include "cuda/sm90/block_sparse/weight_grad.cuh"

namespace moefuse::cuda::sm90::block_sparse {
namespace {

constexpr int kListThreads = 1024;

__global__ __launch_bounds__(kListThreads) void sparse_open_blocks(const BlockPlan plan, const float* gate,
                                                                   const OpenBlocks open) {
  await_inputs();
  int count = 0;
  for (int first = 0; first < plan.blocks; first += kListThreads) {
    const int entry = first + threadIdx.x, block = entry < plan.blocks ? plan.columns.entries[entry].block : -1;
    append_if(within(block, plan.blocks) && gate[block] != 0, block, open.blocks, count);
  }
  if (threadIdx.x == 0) *open.count = count;
}

OpenBlocks list_open_blocks(Context& context, const SparseWeightGrad& grad) {
  int* words = static_cast<int*>(context.scratch((grad.plan.blocks + 1) * sizeof(int)));
  const OpenBlocks open = {words + 1, words};
  launch(context, {1, kListThreads}, sparse_open_blocks, grad.plan, static_cast<const float*>(grad.gate), open);
  return open;
}

struct Division {
  int blocks;  // for each CTA
  int splits;  // of the samples
};

// The division for which the busiest multiprocessor moves the fewest bytes, counted in panels. Every split has steps.
Division divide(const BlockPlan& plan, int steps, int multiprocessors) {
  const int start = 1024 / plan.size;  // what a CTA could load in the time that it takes to start
  const int most = most_blocks(plan.size);
  Division best{};
  int64_t least = INT64_MAX;
  for (int blocks = most; blocks > 0; --blocks) {
    const int tiles = ceil_div(plan.blocks, blocks);
    for (int splits = 1; splits <= std::min(steps, ceil_div(2 * multiprocessors, tiles)); ++splits) {
      const int share = ceil_div(steps, splits);
      if (share * (splits - 1) >= steps) continue;
      const int64_t loads = int64_t{share} * (blocks + 1), sums = 4 * blocks * plan.size / kBlockDepth;  // out and in
      const int64_t cost = ceil_div(tiles * splits, multiprocessors) * (start + loads + sums);
      if (cost < least) least = cost, best = {blocks, splits};
    }
  }
  return best;
}

// Describes the time steps from `first` on, as many as one launch takes.
void describe_time_steps(GradParams& params, const SparseWeightGrad& grad, int first) {
  const BlockPlan& plan = grad.plan;
  params.steps = 0;
  for (int time = 0; time < std::min(kMostTimeSteps, grad.step_count - first); ++time) {
    const SparseWeightGrad::TimeStep& step = grad.steps[first + time];
    params.ends[time] = params.steps += ceil_div(step.samples, kBlockDepth);
    params.maps[time][0] = map_of(step.x, step.samples, plan.rows.count * plan.size);
    params.maps[time][1] = map_of(step.grad, step.samples, plan.columns.count * plan.size);
  }
}

}  // namespace

bool try_run(Context& context, const SparseWeightGrad& grad) {
  const BlockPlan& plan = grad.plan;
  if (size_of(grad.dtype) != kElementBytes || plan.size < kSlab || plan.blocks == 0) return false;
  if (grad.step_count == 0) return false;

  GradParams params{plan};
  if (grad.gate && !grad.gate_grad) params.open = list_open_blocks(context, grad);
  describe_time_steps(params, grad, 0);
  const Division division = divide(plan, params.steps, context.gpu().multiprocessors);
  params.wave = std::max(context.gpu().multiprocessors / division.splits, 1);
  params.blocks = division.blocks;
  // Where one CTA has all of a block's sum, and no gate comes into it, there is no need for a last pass.
  const bool finishes = division.splits == 1 && grad.step_count <= kMostTimeSteps && !grad.gate && !grad.gate_grad;
  const int64_t partial_bytes = sizeof(float) * division.splits * plan.blocks * plan.size * plan.size;
  params.out = finishes ? grad.out : Floats{context.scratch(partial_bytes)};
  params.alpha = finishes ? grad.alpha : 1;
  params.beta = finishes ? grad.beta : 0;

  const dim3 grid(ceil_div(plan.blocks, division.blocks), division.splits);
  for (int first = 0; first < grad.step_count; first += kMostTimeSteps) {
    if (first > 0) {
      describe_time_steps(params, grad, first);
      params.beta = 1;
    }
    with_half_type(grad.dtype, [&](auto type) {
      with_major(!grad.steps[0].x.lies_by_samples(), [&](auto major) {
        using T = decltype(type);
        constexpr Major kMajor = decltype(major)::value;
        launch(context, {grid, kThreads, sizeof(GradShared)},
               plan.size == kSlab ? sparse_weight_grad<T, kMajor, 1> : sparse_weight_grad<T, kMajor, 2>, params);
      });
    });
  }
  if (!finishes) cuda::block_sparse::finish(context, grad, static_cast<const float*>(params.out.data), division.splits);
  return true;
}

}  // namespace moefuse::cuda::sm90::block_sparse
