// The weight's gradient. A CTA has one of the planner's patches, blocks that share few chunks of x and grad, and
// streams a share of the samples through shared memory.
#include <algorithm>
#include <cmath>

#include "cuda/block_sparse/copies.cuh"
#include "cuda/block_sparse/finish.h"
#include "cuda/block_sparse/finish_pack.cuh"
#include "cuda/block_sparse/kernels.h"
#include "cuda/block_sparse/patch_sums.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kThreads = kPatchWarps * kWarp, kMostStages = 4;
constexpr int kMostSteps = 64, kMostMappedSteps = 12;  // what a kernel's parameters can hold

// How the samples are split among a patch's CTAs: each takes `weight` shares of them, but the last only one.
struct Splits {
  int count, weight;

  __host__ __device__ int shares() const { return (count - 1) * weight + 1; }
  __device__ int64_t start(int split, int64_t rounds) const {
    return rounds * min(split * weight, shares()) / shares();
  }
};

struct Job {
  // For each time step, x and then grad.
  union {
    CUtensorMap maps[kMostMappedSteps][2];  // if `tma`
    Features operands[kMostSteps][2];
  };
  int samples[kMostSteps];
  SparseWeightGrad grad;
  const float* gate;  // null if closed blocks are needed too
  float* partial;     // [splits, blocks, size, size], or null to write the results at once
  Splits splits;
  int64_t rounds;  // stages' worth of samples in all the steps
  int stages;
  bool tma;
  bool adds;  // to what `partial` holds
};

struct alignas(kSwizzleAlignment) Lists {
  Piece pieces[Patch::capacity(8)];  // the open ones
  Patch::Chunk chunks[Patch::kChunks];
  int counts[kPatchWarps];
  uint32_t needs[kPatchWarps];
  sm90::Barrier full[kMostStages], empty[kMostStages];
};

// In the ring of stages.
struct Position {
  unsigned count = 0;

  __device__ int slot() const { return count % kMostStages; }
  __device__ int parity() const { return count / kMostStages % 2; }
  __device__ void advance(int stages) { count += slot() + 1 == stages ? kMostStages - slot() : 1; }
};

// Fills the lists, and returns the number of pieces. `needed` gets a bit for each of their chunks.
template <int kSide>
__device__ __forceinline__ int list_pieces(const Job& job, Lists& lists, uint32_t& needed) {
  const Patch& patch = job.grad.plan.patches.patches[blockIdx.x];
  const int size = job.grad.plan.size, across = size / kSide, ordinal = threadIdx.x / (across * across),
            warp = threadIdx.x / kWarp;
  if (threadIdx.x < Patch::kChunks) lists.chunks[threadIdx.x] = patch.chunks[threadIdx.x];
  const int64_t index = int64_t{patch.first} + ordinal;
  const bool exists = ordinal < min(patch.count, Patch::capacity(size)) && within(index, int64_t{job.grad.plan.blocks});
  Piece piece = exists ? job.grad.plan.patches.members[index] : Piece{-1};
  const bool open = within(piece.block, job.grad.plan.blocks) && (!job.gate || job.gate[piece.block] != 0);
  const auto inside = [&](int start) { return min(start, Patch::kChunks * Patch::kChunk - 1) & -size; };
  piece.row = inside(piece.row) + threadIdx.x / across % across * kSide;
  piece.column = inside(piece.column) + threadIdx.x % across * kSide;

  const uint32_t lanes = __ballot_sync(kAllLanes, open);
  needed = __reduce_or_sync(kAllLanes, open ? 1u << piece.row / Patch::kChunk | 1u << piece.column / Patch::kChunk : 0);
  if (lane_index() == 0) lists.counts[warp] = __popc(lanes), lists.needs[warp] = needed;
  __syncthreads();
  needed = __reduce_or_sync(kAllLanes, lists.needs[lane_index() % kPatchWarps]);
  const int count = lane_index() < kPatchWarps ? lists.counts[lane_index()] : 0;
  const int before = __reduce_add_sync(kAllLanes, lane_index() < warp ? count : 0);
  if (open) lists.pieces[before + __popc(lanes & (1u << lane_index()) - 1)] = piece;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, count);
}

// All the warps together fill one stage after another.
template <class T, bool kBySamples>
class Filler {
 public:
  __device__ __forceinline__ Filler(const Job& job, const Lists& lists, uint32_t needed, int64_t round)
      : job_(job), lists_(lists), needed_(needed) {
    for (; round >= ceil_div(job.samples[step_], Layout::kSamples); ++step_)
      round -= ceil_div(job.samples[step_], Layout::kSamples);
    sample_ = round * Layout::kSamples;
  }

  __device__ __forceinline__ void fill(uint32_t stage, sm90::Barrier& full) {
    uses_tma(job_.tma) ? request(stage, full) : copy(stage, full);
    sample_ += Layout::kSamples;
    if (sample_ >= job_.samples[step_]) ++step_, sample_ = 0;
  }

 private:
  using Layout = BoxLayout<T, kBySamples>;

  __device__ __forceinline__ void request(uint32_t stage, sm90::Barrier& full) const {
    const int warp = uniform(threadIdx.x / kWarp);
    if (!sm90::elect_one()) return;
    if (warp == kPatchWarps - 1) full.expect(__popc(needed_) * kBoxBytes);
#pragma unroll
    for (int i = 0; i < ceil_div(Patch::kChunks, kPatchWarps); ++i) {
      const int box = i * kPatchWarps + warp;
      if (!(needed_ >> box & 1)) continue;
      const Patch::Chunk chunk = lists_.chunks[box];
      request_box<kBySamples>(stage + box * kBoxBytes, job_.maps[step_][chunk.is_grad & 1], sample_,
                              chunk.index * Patch::kChunk, full);
    }
  }

  // A thread has the same place in each of its boxes.
  __device__ __forceinline__ void copy(uint32_t stage, sm90::Barrier& full) const {
    constexpr int kTeam = kBoxBytes / 16, kAcross = Layout::kLine / 16;
    const uint32_t thread = settled(threadIdx.x), line = thread % kTeam / kAcross, place = thread % kAcross * kPack<T>;
    const int sample = sample_ + (kBySamples ? line : place), samples_left = job_.samples[step_] - sample;
    const int bytes = samples_left <= 0 ? 0 : kBySamples ? 16 : min(samples_left, kPack<T>) * sizeof(T);
    const uint32_t to = stage + swizzled<Layout::kLine>(line, place * sizeof(T));
#pragma unroll 2
    for (int box = thread / kTeam; box < Patch::kChunks; box += kThreads / kTeam) {
      if (!(needed_ >> box & 1)) continue;
      const Patch::Chunk chunk = lists_.chunks[box];
      const Features& from = job_.operands[step_][chunk.is_grad & 1];
      const int feature = chunk.index * Patch::kChunk + (kBySamples ? place : line);
      const int features =
          (chunk.is_grad & 1 ? job_.grad.plan.columns.count : job_.grad.plan.rows.count) * job_.grad.plan.size;
      const int64_t index = kBySamples ? sample * from.sample_stride + feature : feature * from.feature_stride + sample;
      copy_chunk_start(to + box * kBoxBytes, static_cast<const T*>(from.data) + index, feature < features ? bytes : 0);
    }
    full.arrive_after_copies();
  }

  const Job& job_;
  const Lists& lists_;
  uint32_t needed_;
  int step_ = 0, sample_;
};

// A team of lanes has a piece.
template <int kSide>
__device__ __forceinline__ void write_pieces(const Job& job, const Piece* pieces, int count,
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
__global__ __launch_bounds__(kThreads, 1) void sum_patch(const __grid_constant__ Job job) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  __shared__ Lists lists;
  if (threadIdx.x < kMostStages) {
    lists.full[threadIdx.x].init(uses_tma(job.tma) ? 1 : kThreads);
    lists.empty[threadIdx.x].init(releases_of(kPatchWarps, uses_tma(job.tma)));
    if (uses_tma(job.tma)) sm90::Barrier::publish();
  }
  await_inputs();
  uint32_t needed;
  const int pieces = list_pieces<kSide>(job, lists, needed);
  if (pieces == 0) return;

  const int64_t first = job.splits.start(blockIdx.y, job.rounds);
  const int rounds = job.splits.start(blockIdx.y + 1, job.rounds) - first;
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
      release(lists.empty[to_read.slot()], uses_tma(job.tma));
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
Splits choose_splits(const BlockPlan& plan, int64_t rounds, int multiprocessors) {
  constexpr double kStart = 4, kFinish = 2, kBytesInRound = 40'000;  // for each multiprocessor
  const int patches = plan.patches.count;
  const double writing = 8.0 * plan.blocks * plan.size * plan.size / (kBytesInRound * multiprocessors);
  Splits best;
  double least = HUGE_VAL;
  const auto consider = [&](Splits splits, int64_t turns) {
    const double time = turns * (kStart + ceil_div(rounds, splits.shares())) +
                        (splits.count > 1 ? kFinish + splits.count * writing : 0);
    if (time < 0.97 * least) best = splits, least = time;
  };
  for (int count = 1; count <= multiprocessors; ++count)
    consider({count, 1}, ceil_div(int64_t{patches} * count, multiprocessors));
  // While long splits run, the multiprocessors that are left take several short ones each.
  if (const int spare = multiprocessors % patches; spare > 0 && patches < multiprocessors) {
    const int turns = ceil_div(patches, spare);
    consider({multiprocessors / patches + 1, turns}, turns);
  }
  return best;
}

// Without them closed blocks are summed too, which only a short sum can afford.
bool needs_partial_sums(const Job& job) {
  constexpr int kShort = 16;
  const SparseWeightGrad& grad = job.grad;
  if (job.splits.count > 1 || grad.step_count > kMostSteps) return true;
  return grad.gate_grad ? grad.plan.size > Patch::kChunk : grad.gate && job.rounds > kShort;
}

void set_steps(Job& job, const SparseWeightGrad& grad, int first, int samples_in_round) {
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

void sum_patches(Context& context, const SparseWeightGrad& grad, Means means) {
  if (grad.step_count == 0) return finish(context, grad, nullptr, 0);
  const BlockPlan& plan = grad.plan;
  Job job{};
  job.grad = grad;
  job.gate = static_cast<const float*>(grad.gate);
  job.stages = std::min<int>((means.shared_bytes - sizeof(Lists)) / kPatchStageBytes, kMostStages);
  job.tma = means.tma && grad.step_count <= kMostMappedSteps;

  for (int first = 0; first < grad.step_count; first += kMostSteps) {
    set_steps(job, grad, first, kBoxBytes / Patch::kChunk / size_of(grad.dtype));
    job.adds = first > 0;
    if (!job.adds) {
      job.splits = choose_splits(plan, job.rounds, context.gpu().multiprocessors);
      if (needs_partial_sums(job)) {
        const int64_t sums = int64_t{job.splits.count} * plan.blocks * plan.size * plan.size;
        job.partial = static_cast<float*>(context.scratch(sums * sizeof(float)));
      }
      if (!job.partial || grad.gate_grad) job.gate = nullptr;
    }
    with_variant(grad.dtype, plan.size, grad.steps[0].x, [&](auto type, auto side, auto by_samples) {
      launch(context, {dim3(plan.patches.count, job.splits.count), kThreads, job.stages * kPatchStageBytes},
             sum_patch<decltype(type), decltype(side)::value, decltype(by_samples)::value>, job);
    });
  }
  if (job.partial) finish(context, grad, job.partial, job.splits.count);
}

}  // namespace moefuse::cuda::block_sparse
