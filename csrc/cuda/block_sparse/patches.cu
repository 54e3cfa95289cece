// The weight's gradient. A CTA has one of the planner's patches, blocks that share few chunks of x and grad, and
// streams a share of the samples through shared memory.
#include <algorithm>

#include "cuda/block_sparse/finish.h"
#include "cuda/block_sparse/finish_pack.cuh"
#include "cuda/block_sparse/kernels.h"
#include "cuda/block_sparse/patch_job.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

// In the ring of stages.
struct Position {
  unsigned count = 0;

  __device__ int slot() const { return count % kMostPatchStages; }
  __device__ int parity() const { return count / kMostPatchStages % 2; }
  __device__ void advance(int stages) { count += slot() + 1 == stages ? kMostPatchStages - slot() : 1; }
};

// A team of lanes has a piece.
template <int kSide>
__device__ __forceinline__ void write_pieces(const PatchJob& job, const Piece* pieces, int count,
                                             const PieceSums<kSide>* all_sums) {
  constexpr int kRun = kFinishedAtOnce, kTeam = std::min(kSide * kSide / kRun, int{kWarp});
  const SparseWeightGrad& grad = job.grad;
  const int size = kSide < 32 ? kSide : grad.plan.size;
#pragma unroll 1
  for (int first = 0; first < count; first += kWarp / kTeam) {
    const int own = first + lane_index() / kTeam;
    const Piece piece = pieces[min(own, count - 1)];
    const float gate = gate_of(grad, piece.block);
    float dot = 0;
#pragma unroll 1
    for (int place = lane_index() % kTeam * kRun; place < kSide * kSide && own < count; place += kTeam * kRun) {
      const int row = (piece.row & size - 1) + place / kSide, column = (piece.column & size - 1) + place % kSide;
      const int64_t index = (int64_t{piece.block} * size + row) * size + column;
      auto sums = load<float, kRun>(all_sums[own].at[place / kSide], place % kSide);
      if (job.partial) {
        float* partial = job.partial + int64_t{blockIdx.y} * grad.plan.blocks * size * size;
        const auto before = job.adds ? load<float, kRun>(partial, index) : Pack<float, kRun>{};
        float total[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) total[i] = before[i] + sums[i];
        store(partial, index, Pack<float, kRun>::round(total));
      } else {
        dot += finish_pack(grad, index, gate, [&](float (&to)[kRun]) {
#pragma unroll
          for (int i = 0; i < kRun; ++i) to[i] = sums[i];
        });
      }
    }
    if (job.partial || !grad.gate_grad) continue;
    dot = sum_lanes<kTeam>(dot);
    if (lane_index() % kTeam == 0 && own < count) static_cast<float*>(grad.gate_grad)[piece.block] = dot;
  }
}

template <class T, int kSide, bool kBySamples>
__global__ __launch_bounds__(kPatchThreads, 1) void sum_patch(const __grid_constant__ PatchJob job) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  __shared__ PatchLists lists;
  if (threadIdx.x < kMostPatchStages) {
    lists.full[threadIdx.x].init(uses_tma(job.tma) ? 1 : kPatchThreads);
    lists.empty[threadIdx.x].init(kPatchThreads);
    if (uses_tma(job.tma)) sm90::Barrier::publish();
  }
  await_inputs();
  uint32_t needed;
  const int pieces = list_pieces<kSide>(job, lists, needed);
  if (pieces == 0) return;

  const int64_t first = job.rounds * blockIdx.y / job.splits;
  const int rounds = job.rounds * (blockIdx.y + 1) / job.splits - first;
  Filler<T, kBySamples> filler(job, lists, needed, first);
  PatchSums<T, kSide, kBySamples> sums(lists.pieces, pieces);
  const uint32_t stages = settled(shared_address(memory));
  // With stages to spare, one is filled again a round after it was read, so that no warp waits for the others.
  const int ahead = job.stages > 2 ? job.stages - 1 : job.stages;
  Position to_read, to_fill;
#pragma unroll 1
  for (int round = -ahead; round < rounds; ++round) {
    if (round >= 0) {
      wait(lists.full[to_read.slot()], to_read.parity());
      sums.add(stages + to_read.slot() * kPatchStageBytes);
      lists.empty[to_read.slot()].arrive();
      to_read.advance(job.stages);
    }
    if (round + ahead < rounds) {
      wait(lists.empty[to_fill.slot()], to_fill.parity() ^ 1);
      filler.fill(stages + to_fill.slot() * kPatchStageBytes, lists.full[to_fill.slot()]);
      to_fill.advance(job.stages);
    }
  }
  __syncthreads();
  sums.hand_over(memory, [&](auto... some) { write_pieces<kSide>(job, some...); });
}

// More splits fill the GPU better, but each writes all the sums once more. Times are in rounds.
int choose_splits(const BlockPlan& plan, int64_t rounds, int multiprocessors) {
  constexpr double kStart = 4, kFinish = 2, kBytesInRound = 40'000;  // for each multiprocessor
  const double writing = 8.0 * plan.blocks * plan.size * plan.size / (kBytesInRound * multiprocessors);
  const auto time = [&](int splits) {
    const int64_t turns = ceil_div(int64_t{plan.patches.count} * splits, multiprocessors);
    return turns * (kStart + ceil_div(rounds, splits)) + (splits > 1 ? kFinish + splits * writing : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= multiprocessors; ++splits)
    if (time(splits) < 0.97 * time(best)) best = splits;
  return best;
}

// Without them closed blocks are summed too, which only a short sum can afford.
bool needs_partial_sums(const PatchJob& job) {
  constexpr int kShort = 16;
  const SparseWeightGrad& grad = job.grad;
  if (job.splits > 1 || grad.step_count > kMostSteps) return true;
  return grad.gate_grad ? grad.plan.size > Patch::kChunk : grad.gate && job.rounds > kShort;
}

void set_steps(PatchJob& job, const SparseWeightGrad& grad, int first, int samples_in_round) {
  const int features[] = {grad.plan.rows.count * grad.plan.size, grad.plan.columns.count * grad.plan.size};
  job.rounds = 0;
  for (int i = 0; i < std::min(grad.step_count - first, kMostSteps); ++i) {
    const SparseWeightGrad::TimeStep& step = grad.steps[first + i];
    job.samples[i] = step.samples;
    job.rounds += ceil_div(step.samples, samples_in_round);
    for (const bool is_grad : {false, true}) {
      const Features& operand = is_grad ? step.grad : step.x;
      if (job.tma) {
        job.maps[i][is_grad] =
            map_of(operand, grad.dtype, {step.samples, features[is_grad]}, {samples_in_round, Patch::kChunk});
      } else {
        job.operands[i][is_grad] = operand;
      }
    }
  }
}

}  // namespace

void sum_patches(Context& context, const SparseWeightGrad& grad) {
  if (grad.step_count == 0) return finish(context, grad, nullptr, 0);
  const Gpu& gpu = context.gpu();
  const BlockPlan& plan = grad.plan;
  PatchJob job{};
  job.grad = grad;
  job.gate = static_cast<const float*>(grad.gate);
  job.stages = std::min<int>((gpu.shared_bytes - sizeof(PatchLists)) / kPatchStageBytes, kMostPatchStages);
  job.tma = gpu.is_tuned() && grad.step_count <= kMostMappedSteps;

  for (int first = 0; first < grad.step_count; first += kMostSteps) {
    set_steps(job, grad, first, kBoxBytes / Patch::kChunk / size_of(grad.dtype));
    job.adds = first > 0;
    if (!job.adds) {
      job.splits = choose_splits(plan, job.rounds, gpu.multiprocessors);
      if (needs_partial_sums(job)) {
        const int64_t sums = int64_t{job.splits} * plan.blocks * plan.size * plan.size;
        job.partial = static_cast<float*>(context.scratch(sums * sizeof(float)));
      }
      if (!job.partial || grad.gate_grad) job.gate = nullptr;
    }
    with_variant(grad.dtype, plan.size, grad.steps[0].x, [&](auto type, auto side, auto by_samples) {
      launch(context, {dim3(plan.patches.count, job.splits), kPatchThreads, job.stages * kPatchStageBytes},
             sum_patch<decltype(type), decltype(side)::value, decltype(by_samples)::value>, job);
    });
  }
  if (job.partial) finish(context, grad, job.partial, job.splits);
}

}  // namespace moefuse::cuda::block_sparse
