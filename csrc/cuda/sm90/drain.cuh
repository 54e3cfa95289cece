// The pipelined epilogue. A finished tile is rounded to 16 bits, which halves its registers, and waits there while the
// accumulator starts on the next. Between that tile's wgmma batches it leaves in steps: a slice goes to shared memory,
// comes back by rows, 16 bytes to a lane, and meets its sources, which were requested two steps earlier.
#pragma once

#include "common/epilogue/epilogue.h"
#include "cuda/sm90/accumulator.cuh"

namespace moefuse::cuda::sm90 {

// With kTransposed, a lane's values run down a column of the tile.
template <class Op, bool kTransposed>
class Drain {
  using T = typename Op::Value;
  using Chunk = Pack<T, kChunk>;

  static constexpr int kWarpLines = kSlab / 4;
  static constexpr int kPasses = kWarpLines / kLinesAtOnce;  // in which a warp covers its lines of a slice
  static constexpr int kPassesPerStep = Op::kLight ? kPasses : 1;
  static constexpr int kStepsPerSlice = kPasses / kPassesPerStep;
  static constexpr int kSlabWords = Accumulator::kPerSlab / 2;
  static constexpr int kSliceWords = Op::kSlabs * kSlabWords;
  static constexpr int kSlices = kMaxSlabs / Op::kSlabs;
  static constexpr int kLookahead = 2;

  static_assert(Op::kSlabs + (Op::kSources > 0) <= 2, "a slice and its sources must fit two slabs of staging");
  static_assert(!kTransposed || Op::kLight, "a transposed slice is shared by four warps and must leave in one step");

 public:
  __device__ Drain(const Op& op, Slab (&staging)[2], int group, int warp)
      : op_(op), staging_(staging), group_(group), warp_(warp) {}

  // How many times to call `step` before `begin`.
  __device__ int steps() const { return steps_; }

  // Prepares for the tile that is being multiplied.
  __device__ __forceinline__ void begin(const Tile& tile) {
    tile_ = tile;
    steps_ = tile.has_rows_from(group_ * kSlab) ? ceil_div(tile.slabs, Op::kSlabs) * kStepsPerSlice : 0;
    if constexpr (Op::kSources > 0) {
      const int row = tile.row0 + group_ * kSlab + warp_ * kWarpLines + lane_index() % kWarpLines;
      row_scale_ = row < tile.row_end ? op_.row_scale(row) : 0;
#pragma unroll
      for (int step = 0; step < kLookahead; ++step) request_sources(step);
    }
  }

  // Frees the accumulator.
  template <class Pairs>
  __device__ __forceinline__ void take(Pairs pairs) {
    const auto word = [&](int i) {
      const float2 pair = pairs(i);
      return narrow_pair<T>(pair.x, pair.y);
    };
    uint32_t first[kSliceWords];
#pragma unroll
    for (int i = 0; i < kSliceWords; ++i) first[i] = word(i);
    stage(first);
#pragma unroll
    for (int i = 0; i < (kSlices - 1) * kSliceWords; ++i)
      held_[i / kSliceWords][i % kSliceWords] = word(kSliceWords + i);
  }

  __device__ __forceinline__ void step(int step) {
    const int slice = step / kStepsPerSlice;
#pragma unroll
    for (int later = 1; later < kSlices; ++later) {
      if (step == later * kStepsPerSlice) stage(held_[later - 1]);
    }
    sync();
    const int first_pass = step % kStepsPerSlice * kPassesPerStep;
    Chunk early[kPassesPerStep];  // With no arithmetic to wait behind, the reads must overlap each other.
    if constexpr (Op::kLight) {
#pragma unroll
      for (int i = 0; i < kPassesPerStep; ++i) early[i] = staged(first_pass + i, lane_index() % kLineChunks * kChunk);
    }
#pragma unroll
    for (int i = 0; i < kPassesPerStep; ++i) {
      const Site site = site_of(slice, first_pass + i);
      const auto values = [&](int column) { return Op::kLight ? early[i] : staged(first_pass + i, column); };
      Inputs<T, kChunk> inputs;
      if constexpr (Op::kSources > 0) inputs = collect_sources(step);
      if constexpr (Op::kSumsRows) {
        const float sum = sum_lanes<kLineChunks>(owns(site) ? op_.apply(site, values, inputs) : 0.f);
        if (owns(site) && site.offset == 0) op_.put_sum(site, sum);
      } else if (owns(site)) {
        op_.apply(site, values, inputs);
      }
    }
  }

 private:
  // Among the warps that exchange values through the staging slabs.
  __device__ void sync() const {
    if constexpr (kTransposed) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(kWarpgroup) : "memory");
    } else {
      __syncwarp();
    }
  }

  // Writes a slice, 16 x 16 values at a time: lane l gives the address of one line of the 8 x 8 matrix l / 8.
  __device__ __forceinline__ void stage(const uint32_t (&words)[kSliceWords]) {
    sync();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kSliceWords; i += 4) {
      Slab& slab = staging_[i / kSlabWords];
      const int across = i % kSlabWords / 2 + lane / 16, down = 2 * warp_ + lane / 8 % 2;  // in matrices
      if constexpr (kTransposed) {
        asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(shared_address(&slab.at(8 * across + lane % 8, down))), "r"(words[i]), "r"(words[i + 1]),
                       "r"(words[i + 2]), "r"(words[i + 3])
                     : "memory");
      } else {
        asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(shared_address(&slab.at(8 * down + lane % 8, across))), "r"(words[i]), "r"(words[i + 1]),
                       "r"(words[i + 2]), "r"(words[i + 3])
                     : "memory");
      }
    }
  }

  __device__ int line_of(int pass) const {
    return warp_ * kWarpLines + pass * kLinesAtOnce + lane_index() / kLineChunks;
  }

  __device__ Chunk staged(int pass, unsigned column) const {
    return bit_cast<Chunk>(staging_[column / kSlab].at(line_of(0), column % kSlab / kChunk, pass * kLinesAtOnce));
  }

  __device__ Site site_of(int slice, int pass) const {
    const int row0 = tile_.row0 + group_ * kSlab, column0 = tile_.column0 + slice * Op::kSlabs * kSlab;
    const int offset = lane_index() % kLineChunks * kChunk;
    if constexpr (kTransposed) return {tile_.group, row0 + offset, column0 + line_of(pass), 0};
    return {tile_.group, row0 + line_of(pass), column0, offset};
  }

  __device__ bool owns(Site site) const { return site.row >= tile_.row_begin && site.row < tile_.row_end; }

  // Each lane has places of its own in the second staging slab, so these need no barrier.
  __device__ uint4& source_place(int step, int which) const {
    uint4* places = &staging_[1].chunks[warp_ * kWarpLines][0];
    return places[(step % kLookahead * Op::kSources + which) * kWarp + lane_index()];
  }

  __device__ __forceinline__ void request_sources(int step) {
    const Site site = site_of(step / kPasses, step % kPasses);
    if (step < steps_ && owns(site)) {
#pragma unroll
      for (int which = 0; which < Op::kSources; ++which) {
        if (const T* source = op_.template source<kChunk>(site, which))
          copy_chunk(source_place(step, which), source, true);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ __forceinline__ Inputs<T, kChunk> collect_sources(int step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLookahead - 1) : "memory");
    Inputs<T, kChunk> inputs;
#pragma unroll
    for (int which = 0; which < Op::kSources; ++which)
      inputs.source[which] = bit_cast<Chunk>(source_place(step, which));
    inputs.row_scale = __shfl_sync(kAllLanes, row_scale_, line_of(step % kPasses) % kWarpLines);
    request_sources(step + kLookahead);
    return inputs;
  }

  const Op& op_;
  Slab (&staging_)[2];
  const int group_, warp_;  // the warpgroup among the consumers, and the warp within it
  Tile tile_{};
  int steps_ = 0;
  float row_scale_ = 0;
  uint32_t held_[kSlices - 1][kSliceWords];  // The first slice goes straight to shared memory.
};

}  // namespace moefuse::cuda::sm90
