// The pipelined epilogue. A finished tile moves out of the accumulator into other registers, rounded to 16 bits if
// that is what the epilogue wants, and waits there while the accumulator starts on the next. Between that tile's wgmma
// batches it leaves in steps: a slice goes to shared memory, comes back by rows, and meets its sources, which were
// requested two steps earlier.
#pragma once

#include "cuda/sm90/staging.cuh"

namespace moefuse::cuda::sm90 {

template <class Op, bool kTransposed, int kTileSlabs = kMaxSlabs>
class Drain {
  using T = typename Op::Value;
  using Panels = Staging<T, kTransposed>;

 public:
  static constexpr int kWidest = kTileSlabs;

 private:
  static constexpr int kPack = Panels::kPack;
  static constexpr int kSliceColumns = Op::kSlabs * Panels::kColumns, kSliceWords = Op::kSlabs * Panels::kWords;
  static constexpr int kSlices = kWidest * kSlab / kSliceColumns;
  static constexpr int kStepsPerSlice = Panels::kPasses / Op::kVisits;
  static constexpr int kLookahead = 2;

  static_assert(Op::kSlabs + (Op::kSources > 0) <= 2, "a slice and its sources must fit two slabs of staging");
  static_assert(kLookahead * Op::kVisits * Op::kSources * kWarpgroup * sizeof(uint4) <= sizeof(Slab),
                "too many sources in flight");
  static_assert(sizeof(T) == 2 || (Op::kSlabs == 1 && !Op::kSumsRows), "an fp32 slice is only half a slab");

 public:
  static constexpr int kMostSteps = kSlices * kStepsPerSlice;

  __device__ Drain(const Op& op, Slab (&staging)[2], int group, int warp)
      : op_(op), panels_(staging, group, warp), sources_(staging[1]), group_(group), warp_(warp) {}

  // How many times to call `step` before `begin`.
  __device__ int steps() const { return steps_; }

  // Prepares for the tile that is being multiplied.
  __device__ __forceinline__ void begin(const Tile& tile) {
    const int row0 = tile.row0 + group_ * kSlab;
    cursor_ = op_.locate({tile.group, row0, tile.column0});
    lead_ = tile.row_begin - row0;
    height_ = tile.row_end - tile.row_begin;
    steps_ = tile.has_rows_from(group_ * kSlab) ? ceil_div(tile.slabs * kSlab, kSliceColumns) * kStepsPerSlice : 0;
    if (steps_ == 0) return;
    if constexpr (kDescribesRows<Op>) {
      const int row = row0 + warp_ * Panels::kWarpLines + lane_index() % Panels::kWarpLines;
      row_ = op_.describe(tile.group, min(row, tile.row_end - 1));
    }
    if constexpr (Op::kSources > 0) {
      op_.choose([&](auto choice) {
#pragma unroll
        for (int step = 0; step < kLookahead; ++step) request_sources(choice, step);
      });
    }
  }

  // Frees the accumulator. `pairs(i)` gives its values 2i and 2i + 1.
  template <class Pairs>
  __device__ __forceinline__ void take(Pairs pairs) {
    uint32_t first[kSliceWords];
    pack(pairs, 0, first);
    stage(first);
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) pack(pairs, slice, held_[slice - 1]);
  }

  __device__ __forceinline__ void step(unsigned step) {
    if (step % kStepsPerSlice == 0) {
      stage_held(step / kStepsPerSlice);
      panels_.sync();
    }
    op_.choose([&](auto choice) {
      if constexpr (Op::kSources > 0) wait_for_copies<kLookahead - 1>();
      // Reads come first, since the compiler cannot move them past the epilogue's writes.
      Inputs<Op, kPack> inputs[Op::kVisits];
      Pack<T, kPack> own[Op::kVisits];
#pragma unroll
      for (int i = 0; i < Op::kVisits; ++i) {
        inputs[i] = inputs_of(step, i);
        if constexpr (Op::kSlabs == 1) own[i] = panels_.read(pass_of(step, i), visit_of(step, i).offset);
      }
#pragma unroll
      for (int i = 0; i < Op::kVisits; ++i) {
        Visit visit = visit_of(step, i);
        const auto values = [&](int column) {
          return Op::kSlabs == 1 ? own[i] : panels_.read(pass_of(step, i), column);
        };
        if constexpr (Op::kSumsRows) {
          const float sum = sum_lanes<kLineChunks>(op_.apply(choice, cursor_, visit, values, inputs[i]));
          visit.owned &= visit.offset == 0;
          op_.put_sum(cursor_, visit, sum);
        } else {
          op_.apply(choice, cursor_, visit, values, inputs[i]);
        }
      }
      if constexpr (Op::kSources > 0) request_sources(choice, step + kLookahead);
    });
  }

 private:
  template <class Pairs>
  static __device__ __forceinline__ void pack(Pairs pairs, int slice, uint32_t (&words)[kSliceWords]) {
    constexpr int kPairs = kSliceColumns / 4;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = pairs(slice * kPairs + i);
      if constexpr (sizeof(T) == 2) {
        words[i] = narrow_pair<T>(pair.x, pair.y);
      } else {
        // A mere move would tempt ptxas to leave the value in the accumulator, and then to serialise wgmma.
        words[2 * i] = bit_cast<uint32_t>(pair.x + 0.f);
        words[2 * i + 1] = bit_cast<uint32_t>(pair.y + 0.f);
      }
    }
  }

  __device__ __forceinline__ void stage(const uint32_t (&words)[kSliceWords]) {
    panels_.sync();
#pragma unroll
    for (int panel = 0; panel < Op::kSlabs; ++panel) panels_.write(panel, words + panel * Panels::kWords);
  }

  // Registers have no run-time index. A loop here would be folded into one, and move them all to local memory.
  template <int kSlice = 1>
  __device__ __forceinline__ void stage_held(unsigned slice) {
    if constexpr (kSlice < kSlices) slice == kSlice ? stage(held_[kSlice - 1]) : stage_held<kSlice + 1>(slice);
  }

  static __device__ unsigned pass_of(unsigned step, int i) { return step % kStepsPerSlice * Op::kVisits + i; }

  // The i-th of a step.
  __device__ Visit visit_of(unsigned step, int i) const {
    Visit visit = panels_.visit(pass_of(step, i));
    visit.columns = step / kStepsPerSlice * kSliceColumns;
    visit.owned = within(visit.rows - settled(lead_), height_);
    return visit;
  }

  // Each lane has places of its own, so these need no barrier.
  __device__ uint4& source_place(unsigned step, int i, int which) const {
    return sources_
        .chunks[((step % kLookahead * Op::kVisits + i) * Op::kSources + which) * kWarpgroup + threadIdx.x % kWarpgroup];
  }

  template <class Choice>
  __device__ __forceinline__ void request_sources(Choice choice, unsigned step) {
#pragma unroll
    for (int i = 0; i < Op::kVisits; ++i) {
      Visit visit = visit_of(step, i);
      visit.owned &= step < steps_;
#pragma unroll
      for (int which = 0; which < Op::kSources; ++which) {
        op_.template fetch<kPack>(choice, cursor_, visit, which, [&](bool exists, const auto* pack) {
          copy_chunk_if(exists, shared_address(&source_place(step, i, which)), pack);
        });
      }
    }
    commit_copies();
  }

  // With kTransposed a pack spans rows, so `Row` must be the same for all.
  __device__ __forceinline__ Inputs<Op, kPack> inputs_of(unsigned step, int i) const {
    Inputs<Op, kPack> inputs;
#pragma unroll
    for (int which = 0; which < Op::kSources; ++which)
      inputs.source[which] = bit_cast<Pack<T, kPack>>(source_place(step, i, which));
    if constexpr (kDescribesRows<Op>)
      inputs.row = from_lane(row_, pass_of(step, i) * kLinesAtOnce + lane_index() / kLineChunks);
    return inputs;
  }

  const Op& op_;
  const Panels panels_;
  Slab& sources_;
  const int group_, warp_;
  typename Op::Cursor cursor_{};
  typename Op::Row row_{};     // Lane l has that of the warp's row l % 16.
  int lead_ = 0, height_ = 0;  // The tile's own rows start this far past the cursor's, and are this many.
  int steps_ = 0;
  uint32_t held_[kSlices - 1][kSliceWords];  // The first slice goes straight to shared memory.
};

}  // namespace moefuse::cuda::sm90
