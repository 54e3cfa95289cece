// How a CTA finds the open pieces of its patch, and brings in their operands.
#pragma once

#include "cuda/block_sparse/copies.cuh"
#include "cuda/block_sparse/patch_sums.cuh"

namespace moefuse::cuda::block_sparse {

constexpr int kPatchThreads = kPatchWarps * kWarp, kMostPatchStages = 4;
constexpr int kMostSteps = 64, kMostMappedSteps = 12;  // what a kernel's parameters can hold

struct PatchJob {
  // For each time step, x and then grad.
  union {
    CUtensorMap maps[kMostMappedSteps][2];  // if `tma`
    Features operands[kMostSteps][2];
  };
  int samples[kMostSteps];
  SparseWeightGrad grad;
  const float* gate;  // null if closed blocks are needed too
  float* partial;     // [splits, blocks, size, size], or null to write the results at once
  int splits;         // of the samples, among a patch's CTAs
  int64_t rounds;     // stages' worth of samples in all the steps
  int stages;
  bool tma;
  bool adds;  // to what `partial` holds
};

struct alignas(kSwizzleAlignment) PatchLists {
  Piece pieces[Patch::capacity(8)];  // the open ones
  Patch::Chunk chunks[Patch::kChunks];
  int counts[kPatchWarps];
  uint32_t needs[kPatchWarps];
  sm90::Barrier full[kMostPatchStages], empty[kMostPatchStages];
};

// Fills the lists, and returns the number of pieces. `needed` gets a bit for each of their chunks.
template <int kSide>
__device__ __forceinline__ int list_pieces(const PatchJob& job, PatchLists& lists, uint32_t& needed) {
  const Patch& patch = job.grad.plan.patches.patches[blockIdx.x];
  const int size = job.grad.plan.size, across = size / kSide, ordinal = threadIdx.x / (across * across),
            warp = threadIdx.x / kWarp;
  if (threadIdx.x < Patch::kChunks) lists.chunks[threadIdx.x] = patch.chunks[threadIdx.x];
  const int64_t index = int64_t{patch.first} + ordinal;
  const bool exists = ordinal < min(patch.count, Patch::capacity(size)) && within(index, int64_t{job.grad.plan.blocks});
  Piece piece = exists ? job.grad.plan.patches.members[index] : Piece{-1, 0, 0};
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
  __device__ __forceinline__ Filler(const PatchJob& job, const PatchLists& lists, uint32_t needed, int64_t round)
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
    for (int box = thread / kTeam; box < Patch::kChunks; box += kPatchThreads / kTeam) {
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

  const PatchJob& job_;
  const PatchLists& lists_;
  uint32_t needed_;
  int step_ = 0, sample_;
};

}  // namespace moefuse::cuda::block_sparse
