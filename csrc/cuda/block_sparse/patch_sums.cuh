// A warp's share of a patch: the sums of a fixed number of pieces, whose operands lie at addresses that it learns at
// run time. A piece is a block, or 32 × 32 of a larger one.
#pragma once

#include "cuda/block_sparse/fragments.cuh"

namespace moefuse::cuda::block_sparse {

using Patch = BlockPatches::Patch;
using Piece = BlockPatches::Member;

constexpr int kPatchWarps = 16;

// A stage has a box for each of the patch's chunks, with 64 bytes of each feature.
constexpr int kBoxBytes = 64 * Patch::kChunk, kPatchStageBytes = Patch::kChunks * kBoxBytes;

template <class T, bool kBySamples>
struct BoxLayout {
  static constexpr int kSamples = kBoxBytes / Patch::kChunk / sizeof(T);
  static constexpr int kLine = (kBySamples ? Patch::kChunk : kSamples) * sizeof(T);

  static __device__ __forceinline__ uint32_t offset(uint32_t feature, uint32_t sample) {
    const uint32_t box = feature / Patch::kChunk * kBoxBytes, own = feature % Patch::kChunk;
    return box + (kBySamples ? swizzled<kLine>(sample, own * sizeof(T)) : swizzled<kLine>(own, sample * sizeof(T)));
  }
};

// Padded against bank conflicts.
template <int kSide>
struct alignas(16) PieceSums {
  float at[kSide][kSide | 8];
};

template <class T, int kSide, bool kBySamples>
class PatchSums {
 public:
  // Takes this warp's run of the patch's `total` pieces.
  __device__ __forceinline__ PatchSums(const Piece* pieces, int total) {
    const int warp = uniform(threadIdx.x / kWarp), first = total * warp / kPatchWarps;
    pieces_ = pieces + first;
    count_ = total * (warp + 1) / kPatchWarps - first;
    const Piece own = lane_index() < count_ ? pieces_[lane_index()] : Piece{};
    const uint32_t row_before = __shfl_up_sync(kAllLanes, own.row, 1);
    new_rows_ = __ballot_sync(kAllLanes, lane_index() < count_ && own.row != row_before);
    const uint32_t lanes = Rows::lane_offset(row_at) | Columns::lane_offset(column_at) << 16;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      places_[i] = __shfl_sync(kAllLanes, Layout::offset(own.row, 0) | Layout::offset(own.column, 0) << 16, i) ^ lanes;
    }
  }

  __device__ __forceinline__ void add(uint32_t stage) {
#pragma unroll 1
    for (int half = 0; half < 2; half += kHalves) add(stage, Layout::offset(0, half * kDepth<T>));
  }

  // Passes the sums through this warp's part of `memory`, some pieces at a time, to `take(pieces, count, sums)`.
  template <class Take>
  __device__ __forceinline__ void hand_over(void* memory, Take take) const {
    constexpr int kAtOnce = Patch::kChunk * Patch::kChunk / (kSide * kSide);
    static_assert(kPatchWarps * kAtOnce * sizeof(PieceSums<kSide>) <= 2 * kPatchStageBytes);
    PieceSums<kSide>* own = static_cast<PieceSums<kSide>*>(memory) + threadIdx.x / kWarp * kAtOnce;
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kAtOnce * kOctets * kOctets; ++j) {
        const int i = j / (kOctets * kOctets), row = j / kOctets % kOctets, octet = j % kOctets;
        const float (&sums)[4] = at_[first + i][row / 2][octet];
        reinterpret_cast<float2&>(own[i].at[8 * row + lane_index() / 4][8 * octet + lane_index() % 4 * 2]) = {
            sums[row % 2 * 2], sums[row % 2 * 2 + 1]};
      }
      __syncwarp();
      take(pieces_ + first, min(count_ - first, kAtOnce), own);
    }
  }

 private:
  using Layout = BoxLayout<T, kBySamples>;
  static constexpr int kHalves = 4 / sizeof(T);  // of a stage's samples, which there are registers for
  using Rows = Matrices<T, !kBySamples, 4>;
  using Columns = Matrices<T, !kBySamples, 2 * kHalves>;
  static constexpr int kTiles = ceil_div(kSide, 16), kOctets = kSide / 8;
  static constexpr int kCount = Patch::capacity(kSide) / kPatchWarps;
  static constexpr int kTogether = sizeof(T) == 2 ? 32 / kSide : 1;  // pieces whose loads overlap

  // Any order of the samples will do if both operands have it. Words that are read singly need this one to spread
  // over the banks.
  static __device__ __forceinline__ uint32_t sample_of(uint32_t matrix, uint32_t depth) {
    return Rows::kByWords ? matrix / 2 * 8 | 2 * depth | matrix % 2 : matrix * kPack<T> | depth;
  }

  // A piece of 8 fills the instruction's 16 rows twice.
  static __device__ __forceinline__ uint32_t row_at(uint32_t matrix, uint32_t feature, uint32_t depth) {
    return Layout::offset(matrix % 2 * 8 % kSide | feature, sample_of(matrix / 2, depth));
  }

  static __device__ __forceinline__ uint32_t column_at(uint32_t matrix, uint32_t feature, uint32_t depth) {
    return Layout::offset(feature, sample_of(matrix, depth));
  }

  __device__ __forceinline__ void add(uint32_t stage, uint32_t sample_offset) {
    Fragment<T, 4> rows[kHalves][kTiles];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % kTogether == 0 && i >= count_) break;
      const uint32_t place = settled(places_[i]);
      if (i == 0 || new_rows_ >> i & 1) {
#pragma unroll
        for (int j = 0; j < kHalves * kTiles; ++j) {
          const uint32_t offset = Layout::offset(j % kTiles * 16, j / kTiles * kDepth<T>);
          uint32_t words[4];
          Rows::load(words, shifted(shifted(stage + (place & 0xffff), sample_offset), offset), row_at);
          rows[j / kTiles][j % kTiles] = fragment<T>(words);
        }
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        uint32_t words[2 * kHalves];
        Columns::load(words, shifted(shifted(stage + (place >> 16), sample_offset), Layout::offset(8 * octet, 0)),
                      column_at);
        const auto columns = fragment<T>(words);
#pragma unroll
        for (int j = 0; j < kHalves * kTiles; ++j) {
          accumulate(at_[i][j % kTiles][octet], rows[j / kTiles][j % kTiles], columns, j / kTiles);
        }
      }
    }
  }

  float at_[kCount][kTiles][kOctets][4] = {};
  uint32_t places_[kCount];  // this lane's offsets in a stage, of x in the low half and of grad in the high one
  uint32_t new_rows_;        // a bit for each piece whose x is not that of the one before
  const Piece* pieces_;
  int count_;
};

}  // namespace moefuse::cuda::block_sparse
