// A team of threads has one block. Small blocks share a CTA.
#include <algorithm>

#include "cuda/block_sparse/finish.h"
#include "cuda/block_sparse/finish_pack.cuh"
#include "cuda/warp.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kPack = kFinishedAtOnce, kLeastThreads = 256, kMostThreads = 1024;
constexpr int kLeastTeam = 8 * 8 / kPack;

__global__ __launch_bounds__(kMostThreads) void finish_blocks(const SparseWeightGrad args, const float* partial,
                                                              int splits, int team) {
  __shared__ float dots[kMostThreads / kLeastTeam];
  await_inputs();
  const int area = args.plan.size * args.plan.size, member = threadIdx.x % team;
  const int64_t block = int64_t{blockIdx.x} * (blockDim.x / team) + threadIdx.x / team;
  const bool present = block < args.plan.blocks;
  const float gate = present ? gate_of(args, block) : 1.f;
  if (gate == 0 && !args.gate_grad) splits = 0;

  float dot = 0;
  for (int offset = member * kPack; offset < area && present; offset += team * kPack) {
    const int64_t index = block * area + offset;
    dot += finish_pack(args, index, gate, [&](float (&sums)[kPack]) {
#pragma unroll 4
      for (int split = 0; split < splits; ++split) {
        const auto part = load<float, kPack>(partial, int64_t{split} * args.plan.blocks * area + index);
#pragma unroll
        for (int i = 0; i < kPack; ++i) sums[i] += part[i];
      }
    });
  }
  if (!args.gate_grad) return;

  dot = sum_lanes<kLeastTeam>(dot);
  if (threadIdx.x % kLeastTeam == 0) dots[threadIdx.x / kLeastTeam] = dot;
  __syncthreads();
  if (member == 0 && present) {
    for (int i = 1; i < team / kLeastTeam; ++i) dot += dots[threadIdx.x / kLeastTeam + i];
    static_cast<float*>(args.gate_grad)[block] = dot;
  }
}

}  // namespace

void finish(Context& context, const SparseWeightGrad& grad, const float* partial, int splits) {
  if (grad.plan.blocks == 0) return;
  const int team = std::min(grad.plan.size * grad.plan.size / kPack, kMostThreads);
  const int threads = std::max(team, kLeastThreads);
  launch(context, {dim3(ceil_div(grad.plan.blocks, threads / team)), dim3(threads)}, finish_blocks, grad, partial,
         splits, team);
}

}  // namespace moefuse::cuda::block_sparse
