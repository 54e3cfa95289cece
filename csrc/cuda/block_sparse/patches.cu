// The weight's gradient. A CTA has one of the planner's patches, blocks that share few chunks of x and grad, and
// streams a share of the samples through shared memory. Each warp keeps the sums of a fixed number of pieces, and finds
// their operands at addresses that it learns at run time.
#include <algorithm>

#include "cuda/block_sparse/finish.h"
#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/kernels.h"

namespace moefuse::cuda::block_sparse {
namespace {

using Patch = BlockPatches::Patch;
using TimeStep = SparseWeightGrad::TimeStep;

constexpr int kWarps = 16, kThreads = kWarps * kWarp, kStages = 3;
constexpr int kFeatures = Patch::kChunks * Patch::kChunk;
constexpr int kMostSteps = 64;  // what a kernel's parameters can hold

struct Job {
  BlockPlan plan;
  const float* gate;  // null if closed blocks are needed too
  float* partial;
  int splits;
  int slices;      // in a stage; each has the samples of one instruction
  int64_t rounds;  // stages' worth of samples in all the steps
  bool adds;       // to what `partial` holds
  TimeStep steps[kMostSteps];
};

// A slice is a padded line for each sample, or two planes that have 16 bytes of each feature.
constexpr int kSliceBytes = 32 * (kFeatures + 8);

template <class T, bool kBySamples>
struct Slices {
  static constexpr int kPlane = 16 * kFeatures + 32;
  static constexpr int kBytes = kBySamples ? kSliceBytes : 2 * kPlane;

  static __device__ __forceinline__ uint32_t offset(uint32_t feature, uint32_t sample) {
    if constexpr (kBySamples) return (sample * (kFeatures + 8) + feature) * sizeof(T);
    return sample / kPack<T> * kPlane + feature * 16 + sample % kPack<T> * sizeof(T);
  }
};

// A thread copies from one chunk only, and walks down the lines of x or grad.
template <class T, bool kBySamples>
class Copier {
 public:
  __device__ Copier(const Job& job, const Patch& patch, uint32_t needed, int64_t round) : job_(job) {
    constexpr int kAcross = kFeatures / kPack<T>, kTeam = kThreads / Patch::kChunks;
    const uint32_t planes = 2 * job.slices, thread = threadIdx.x;
    const uint32_t place =
        kBySamples ? thread % kAcross * kPack<T> : thread / kTeam * Patch::kChunk + thread % kTeam / planes;
    down_ = kBySamples ? kThreads / kAcross : kTeam / planes;
    own_sample_ = kBySamples ? thread / kAcross : thread % planes * kPack<T>;
    offset_ = Slices<T, kBySamples>::offset(place, own_sample_);

    const Patch::Chunk chunk = patch.chunks[place / Patch::kChunk];
    is_grad_ = chunk.is_grad;
    feature_ = chunk.index * Patch::kChunk + place % Patch::kChunk;
    features_left_ = 0;
    const int features = (is_grad_ ? job.plan.columns.count : job.plan.rows.count) * job.plan.size;
    if (needed >> place / Patch::kChunk & 1 && within(feature_, features)) features_left_ = features - feature_;

    const int samples = job.slices * kDepth<T>;
    for (step_ = 0; round >= ceil_div(job.steps[step_].samples, samples); ++step_)
      round -= ceil_div(job.steps[step_].samples, samples);
    sample_ = round * samples;
  }

  __device__ __forceinline__ void copy_next(uint32_t stage) {
    const TimeStep& step = job_.steps[step_];
    if (features_left_ > 0) {
      const int sample = sample_ + own_sample_, samples_left = step.samples - sample;
      const int64_t stride = kBySamples ? (is_grad_ ? step.grad.sample_stride : step.x.sample_stride)
                                        : (is_grad_ ? step.grad.feature_stride : step.x.feature_stride);
      const T* from = static_cast<const T*>(is_grad_ ? step.grad.data : step.x.data) +
                      (kBySamples ? sample * stride + feature_ : feature_ * stride + sample);
      const int bytes = kBySamples ? 16 : min(max(samples_left, 0), kPack<T>) * sizeof(T);
      uint32_t to = stage + offset_;
      int lines_left = kBySamples ? samples_left : features_left_;
#pragma unroll 1
      for (int slice = 0; slice < job_.slices; ++slice) {
#pragma unroll
        for (int i = 0; i < 32 * kFeatures / (16 * kThreads); ++i, lines_left -= down_, from += down_ * stride) {
          copy_chunk_start(to, from, lines_left > 0 ? bytes : 0);
          to += Slices<T, kBySamples>::offset(kBySamples ? 0 : down_, kBySamples ? down_ : 0);
        }
      }
    }
    sample_ += job_.slices * kDepth<T>;
    if (sample_ >= step.samples) ++step_, sample_ = 0;
  }

 private:
  const Job& job_;
  bool is_grad_;
  int feature_, features_left_, own_sample_, down_;
  uint32_t offset_;
  int step_, sample_;
};

// A block, or 32 × 32 of a larger one. `row` and `column` are its features within a stage.
struct Piece {
  int64_t offset;  // in w
  uint32_t row, column;
};

// Gives each of a warp's first lanes one of its pieces, and returns how many they are.
template <int kSide>
__device__ __forceinline__ int find_pieces(const Job& job, const Patch& patch, Piece& piece) {
  const int size = job.plan.size, across = size / kSide, index = lane_index() * kWarps + threadIdx.x / kWarp;
  const int ordinal = index / (across * across), row = index / across % across * kSide, column = index % across * kSide;
  const int64_t member_index = int64_t{patch.first} + ordinal;
  BlockPatches::Member member = {-1};
  if (ordinal < min(patch.count, Patch::capacity(size)) && within(member_index, int64_t{job.plan.blocks})) {
    member = job.plan.patches.members[member_index];
  }
  const bool open = within(member.block, job.plan.blocks) && (!job.gate || job.gate[member.block] != 0);
  constexpr uint32_t kInside = kFeatures - kSide;
  piece = {int64_t{member.block} * size * size + row * size + column, member.row + row & kInside,
           member.column + column & kInside};
  const uint32_t lanes = __ballot_sync(kAllLanes, open);
  piece = from_lane(piece, __fns(lanes, 0, lane_index() + 1));
  return __popc(lanes);
}

template <class T, int kSide, bool kBySamples>
struct PieceSums {
  static constexpr int kTiles = ceil_div(kSide, 16), kOctets = kSide / 8;
  static constexpr int kCount = Patch::capacity(kSide) / kWarps;
  static constexpr int kTogether = sizeof(T) == 2 ? 32 / kSide : 1;  // pieces whose loads overlap
  using Layout = Slices<T, kBySamples>;

  float at[kCount][kTiles][kOctets][4] = {};
  uint32_t places[kCount];  // the offsets of a piece's row and column, in the two halves

  __device__ __forceinline__ PieceSums(const Piece& piece) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      places[i] = __shfl_sync(kAllLanes, Layout::offset(piece.row, 0) | Layout::offset(piece.column, 0) << 16, i);
    }
  }

  __device__ __forceinline__ void add(int i, uint32_t slice) {
    const uint32_t place = settled(places[i]);
    uint32_t words[4];
    if constexpr (kSide == 8) {
      // One load brings both operands. Those of grad also fill the lower rows of x, whose sums are not used.
      load_operand<T, !kBySamples>(words, [&](uint32_t matrix, uint32_t feature, uint32_t sample) {
        return slice + Layout::offset(feature, matrix / 2 * kPack<T> + sample) +
               __byte_perm(place, 0, matrix % 2 ? 0x4432 : 0x4410);
      });
      accumulate(at[i][0][0], fragment<T>(words), fragment<T, 2>({words[1], words[3]}), 0);
    } else {
      constexpr int kOctetsAtOnce = 4 / sizeof(T);
      Fragment<T, 4> rows[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        load_operand<T, !kBySamples>(words, [&](uint32_t matrix, uint32_t feature, uint32_t sample) {
          return slice + Layout::offset(matrix % 2 * 8 + feature, matrix / 2 * kPack<T> + sample) + (place & 0xffff) +
                 Layout::offset(16 * tile, 0);
        });
        rows[tile] = fragment<T>(words);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; octet += kOctetsAtOnce) {
        uint32_t words[2 * kOctetsAtOnce];
        load_operand<T, !kBySamples>(words, [&](uint32_t matrix, uint32_t feature, uint32_t sample) {
          return slice + Layout::offset(matrix / 2 * 8 + feature, matrix % 2 * kPack<T> + sample) + (place >> 16) +
                 Layout::offset(8 * octet, 0);
        });
        const auto columns = fragment<T>(words);
#pragma unroll
        for (int j = 0; j < kOctetsAtOnce * kTiles; ++j) {
          const int tile = j / kOctetsAtOnce, own = j % kOctetsAtOnce;
          accumulate(at[i][tile][octet + own], rows[tile], columns, own);
        }
      }
    }
  }

  __device__ __forceinline__ void add_all(int count, uint32_t slice) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % kTogether == 0 && i >= count) break;
      add(i, slice);
    }
  }

  __device__ __forceinline__ void store(const Job& job, float* partial, const int64_t* offsets, int count) const {
    const int size = kSide < 32 ? kSide : job.plan.size;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i >= count) break;
      float* corner = partial + offsets[i] + (lane_index() / 4 * size + lane_index() % 4 * 2);
#pragma unroll
      for (int j = 0; j < kOctets * kOctets; ++j) {
        const int row = j / kOctets, octet = j % kOctets;
        float2& to = *reinterpret_cast<float2*>(corner + 8 * (row * size + octet));
        const float2 before = job.adds ? to : float2{};
        to = {before.x + at[i][row / 2][octet][row % 2 * 2], before.y + at[i][row / 2][octet][row % 2 * 2 + 1]};
      }
    }
  }
};

template <class T, int kSide, bool kBySamples>
__global__ __launch_bounds__(kThreads, 1) void sum_patch(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) uint8_t memory[];
  __shared__ uint32_t chunks_of[kWarps];
  __shared__ int64_t offsets[kWarps][PieceSums<T, kSide, kBySamples>::kCount];
  const Patch& patch = job.plan.patches.patches[blockIdx.x];
  await_inputs();
  Piece piece;
  const int count = find_pieces<kSide>(job, patch, piece);
  const uint32_t own = lane_index() < count ? 1u << piece.row / Patch::kChunk | 1u << piece.column / Patch::kChunk : 0;
  const uint32_t chunks = __reduce_or_sync(kAllLanes, own);
  if (lane_index() == 0) chunks_of[threadIdx.x / kWarp] = chunks;
  if (lane_index() < count) offsets[threadIdx.x / kWarp][lane_index()] = piece.offset;
  __syncthreads();
  const uint32_t needed = __reduce_or_sync(kAllLanes, chunks_of[threadIdx.x % kWarps]);
  if (needed == 0) return;

  const int64_t first = job.rounds * blockIdx.y / job.splits;
  const int rounds = job.rounds * (blockIdx.y + 1) / job.splits - first;
  Copier<T, kBySamples> copier(job, patch, needed, first);
  PieceSums<T, kSide, kBySamples> sums(piece);
  const uint32_t stage_bytes = job.slices * kSliceBytes;
  int slot = 1;  // that of round 0 is 0
#pragma unroll 1
  for (int round = 1 - kStages; round < rounds; ++round, slot = slot == kStages - 1 ? 0 : slot + 1) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (round + kStages - 1 < rounds)
      copier.copy_next(shared_address(memory) + (slot ? slot - 1 : kStages - 1) * stage_bytes);
    commit_copies();
    if (round < 0) continue;
#pragma unroll 1
    for (int slice = 0; slice < job.slices; ++slice) {
      sums.add_all(count, shared_address(memory) + slot * stage_bytes + slice * Slices<T, kBySamples>::kBytes);
    }
  }
  sums.store(job, job.partial + int64_t{blockIdx.y} * job.plan.blocks * job.plan.size * job.plan.size,
             offsets[threadIdx.x / kWarp], count);
}

// More splits fill the GPU better, but each writes all the sums once more. Times are in those of one slice.
int choose_splits(const BlockPlan& plan, int64_t slices, int multiprocessors) {
  constexpr double kStart = 8, kBytesInTime = 20'000;  // for each multiprocessor
  const double writing = 8.0 * plan.blocks * plan.size * plan.size / (kBytesInTime * multiprocessors);
  const auto time = [&](int splits) {
    return ceil_div(int64_t{plan.patches.count} * splits, multiprocessors) * (kStart + ceil_div(slices, splits)) +
           splits * writing;
  };
  int best = 1;
  for (int splits = 2; splits <= multiprocessors; ++splits)
    if (time(splits) < 0.97 * time(best)) best = splits;
  return best;
}

}  // namespace

void sum_patches(Context& context, const SparseWeightGrad& grad, Means means) {
  if (grad.step_count == 0) return finish(context, grad, nullptr, 0);
  const BlockPlan& plan = grad.plan;
  Job job{plan, grad.gate_grad ? nullptr : static_cast<const float*>(grad.gate)};
  job.slices = means.shared_bytes > 2 * kStages * kSliceBytes ? 2 : 1;
  const int samples = job.slices * 32 / size_of(grad.dtype);

  for (int first = 0; first < grad.step_count; first += kMostSteps) {
    job.rounds = 0;
    for (int i = 0; i < std::min(grad.step_count - first, kMostSteps); ++i) {
      job.steps[i] = grad.steps[first + i];
      job.rounds += ceil_div(job.steps[i].samples, samples);
    }
    job.adds = first > 0;
    if (!job.adds) {
      job.splits = choose_splits(plan, job.rounds * job.slices, context.gpu().multiprocessors);
      job.partial =
          static_cast<float*>(context.scratch(sizeof(float) * job.splits * plan.blocks * plan.size * plan.size));
    }
    with_variant(grad.dtype, plan.size, grad.steps[0].x, [&](auto type, auto side, auto by_samples) {
      launch(context, {dim3(plan.patches.count, job.splits), kThreads, kStages * job.slices * kSliceBytes},
             sum_patch<decltype(type), decltype(side)::value, decltype(by_samples)::value>, job);
    });
  }
  finish(context, grad, job.partial, job.splits);
}

}  // namespace moefuse::cuda::block_sparse
