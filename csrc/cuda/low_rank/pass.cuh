// One warp's pass over 128 columns of some of an expert's rows, 16 rows at a time, through a ring of its own. Its part
// of the factor, and of that one's gradient, stays in registers.
#pragma once

#include "common/epilogue/epilogue.h"
#include "common/low_rank.h"
#include "cuda/mma.cuh"

namespace moefuse::cuda::low_rank {

constexpr int kRows = 16, kColumns = 128, kStages = 3;

struct RowRange {
  int group, begin, end;
};

template <int kRank, bool kExists>
struct Partner {};

template <int kRank>
struct Partner<kRank, true> {
  uint4 partner[kRows][kRank / 8];
  float weights[kRows];
};

// kRank is 16 or 32. Zeros stand for the rows' values past the real rank, the width or the range.
template <class T, int kRank, bool kThin, bool kGradient>
class Pass {
  static constexpr int kSteps = kColumns / 16, kChunks = kColumns / 8, kEighths = kRank / 8;

 public:
  struct Stage : Partner<kRank, kGradient> {
    uint4 wide[kRows * kChunks];
  };

  // Lane 4g + t has the ranks 2t and 2t + 1 of each eight, for rows or columns g and g + 8.
  using Sums = float[kEighths][4];

  __device__ Pass(const LowRank& args, RowRange range, int column, Stage (&ring)[kStages])
      : args_(args), range_(range), column_(column), ring_(ring) {
    const int own = column + lane_index() % kChunks * 8;
    chunk_ = settled(static_cast<const T*>(args.wide.data) + own);
    height_ = own >= args.width ? 0 : args.order.tokens.index ? args.order.tokens.size : args.order.rows;
  }

  // If kThin, calls take(row, sums) for each 16 rows.
  template <class Take>
  __device__ __forceinline__ void run(Take take) {
    int sources[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) sources[i] = source_of(range_.begin + i * kRows);
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) request(ring_[i], range_.begin + i * kRows, sources[i]);
    if constexpr (kThin) read_factor();

    int source = sources[kStages - 1];
#pragma unroll 1
    for (int row = range_.begin, stage = 0, spent = kStages - 1; row < range_.end; row += kRows) {
      __syncwarp();
      request(ring_[spent], row + (kStages - 1) * kRows, source);
      source = source_of(row + kStages * kRows);
      wait_for_copies<kStages - 1>();
      __syncwarp();
      if constexpr (kGradient) add_to_gradient(ring_[stage]);
      if constexpr (kThin) {
        Sums sums = {};
        multiply(sums, ring_[stage]);
        take(row, sums);
      }
      spent = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
    }
    wait_for_all_copies();
  }

  __device__ __forceinline__ void write_gradient(const Factor& to, int group) const {
    with_type_within<float>(to.values.dtype, [&](auto type) {
      using Value = decltype(type);
      Value* first = advance<Value>(to.values.data, to.index(group, lane_index() % 4 * 2, column_ + lane_index() / 4));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (column_ + 8 * chunk >= args_.width) break;
#pragma unroll
        for (int i = 0; i < 2 * kEighths; ++i) {
          const Value value = narrow<Value>(gradient_[chunk / 2][i / 2][chunk % 2 * 2 + i % 2]);
          if (i / 2 * 8 < args_.rank) first[to.offset(i / 2 * 8 + i % 2, 8 * chunk)] = value;
        }
      }
    });
  }

 private:
  // Lane l finds that of row l % 16 from `first` on.
  __device__ int source_of(int first) const {
    return indexed(args_.order.tokens.index, min(first + lane_index() % kRows, range_.end - 1));
  }

  static __device__ int place(unsigned line, unsigned chunk) { return line * kChunks + (chunk ^ line % 8); }

  __device__ __forceinline__ void request(Stage& stage, int first, int source) const {
    const int lane = lane_index();
    if (first + lane % kRows >= range_.end) source = -1;
#pragma unroll
    for (int top = 0; top < kRows; top += kWarp / kChunks) {
      const int line = top + lane / kChunks, row = __shfl_sync(kAllLanes, source, line);
      copy_chunk(shared_address(&stage.wide[place(line, lane % kChunks)]),
                 advance<const char>(chunk_, uint64_t{unsigned(row)} * unsigned(args_.wide.outer_stride * sizeof(T))),
                 within(row, height_));
    }
    if constexpr (kGradient) {
      const int line = lane % kRows, row = first + line;
#pragma unroll
      for (int i = 0; i < kEighths; i += 2) {
        const int eighth = i + lane / kRows;
        copy_chunk(shared_address(&stage.partner[line][eighth]),
                   static_cast<const T*>(args_.partner) + int64_t{row} * args_.rank + 8 * eighth,
                   row < range_.end && 8 * eighth < args_.rank);
      }
      if (args_.row_weights && lane < kRows)
        copy_word(shared_address(&stage.weights[line]), args_.row_weights + row, row < range_.end);
    }
    commit_copies();
  }

  // Past the rank or the width, its last values come again: a branch would make each load wait for the one before.
  __device__ __forceinline__ void read_factor() {
    const Factor& factor = args_.factor;
    with_type_within<float>(factor.values.dtype, [&](auto type) {
      const auto* first = advance<const decltype(type)>(
          factor.values.data, factor.index(range_.group, lane_index() / 4, lane_index() % 4 * 2));
#pragma unroll
      for (int i = 0; i < kChunks * kEighths; ++i) {
        const int chunk = i / kEighths, eighth = i % kEighths;
        const int rank = min(8 * eighth, args_.rank - 8), column = min(column_ + 8 * chunk, args_.width - 8);
        factor_[chunk / 2][eighth][chunk % 2] =
            narrow_pair<T>(widen(first[factor.offset(rank, column)]), widen(first[factor.offset(rank, column + 1)]));
      }
    });
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void read_square(uint32_t (&words)[4], const Stage& stage, int step) {
    load_matrices<kTransposed>(
        words, shared_address(&stage.wide[place(lane_index() % kRows, 2 * step + lane_index() / kRows)]));
  }

  __device__ __forceinline__ void multiply(Sums& sums, const Stage& stage) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t wide[4];
      read_square<false>(wide, stage, step);
#pragma unroll
      for (int i = 0; i < kEighths; ++i) multiply_add<T>(sums[i], wide, factor_[step][i][0], factor_[step][i][1]);
    }
  }

  __device__ __forceinline__ void add_to_gradient(const Stage& stage) {
    uint32_t partner[kEighths][2];
#pragma unroll
    for (int eighth = 0; eighth < kEighths; ++eighth) {
      load_matrices<true>(partner[eighth], shared_address(&stage.partner[lane_index() % kRows][eighth]));
#pragma unroll
      for (int half = 0; half < 2 && args_.row_weights; ++half) {
        const float* weights = &stage.weights[8 * half + lane_index() % 4 * 2];
        const Pack<T, 2> pair = {partner[eighth][half]};
        partner[eighth][half] = narrow_pair<T>(pair[0] * weights[0], pair[1] * weights[1]);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t wide[4];
      read_square<true>(wide, stage, step);
#pragma unroll
      for (int i = 0; i < kEighths; ++i)
        multiply_add<T>(gradient_[step][i], {wide[0], wide[2], wide[1], wide[3]}, partner[i][0], partner[i][1]);
    }
  }

  const LowRank& args_;
  const RowRange range_;
  const int column_;
  Stage (&ring_)[kStages];
  const T* chunk_;  // this lane's, in the first row
  int height_;      // of `wide`; 0 if there is no such chunk
  uint32_t factor_[kSteps][kEighths][2];
  Sums gradient_[kSteps] = {};
};

}  // namespace moefuse::cuda::low_rank
