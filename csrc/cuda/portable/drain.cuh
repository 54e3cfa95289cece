// The epilogue. A main loop leaves its whole tile in shared memory, which frees the registers and hides who had which
// value. From there it goes row by row, a few passes after the epilogue's sources were requested.
#pragma once

#include "cuda/portable/panel.cuh"

namespace moefuse::cuda::portable {

// The padding spreads the rows over the banks.
template <class Value>
struct alignas(kChunkBytes) Results {
  Value values[kTileRows][kTileColumns + 8];

  template <int kCount>
  __device__ __forceinline__ void put(int row, int column, const float (&neighbours)[kCount]) {
    store(values[row], column, Pack<Value, kCount>::round(neighbours));
  }
};

template <class Op>
class Drain {
  using Value = typename Op::Value;
  static constexpr int kPack = kChunkBytes / sizeof(Value), kSlabLanes = kSlab / kPack;
  static constexpr int kLineLanes = kTileColumns / Op::kSlabs / kPack, kPassLines = kThreads / kLineLanes;
  static constexpr int kLookahead = Op::kSources < 2 ? 4 : sizeof(Value) == 2 ? 3 : 2;

  struct Shared {
    Results<Value> results;
    Pack<Value, kPack> sources[kLookahead][std::max(Op::kSources, 1)][kThreads];  // Each thread has its own.
    typename Op::Row rows[kTileRows];
  };
  static_assert(sizeof(Shared) <= (sizeof(Value) == 2 ? Lean::kSharedBytes : kSharedBytes),
                "too many sources in flight");
  static_assert(kThreads == kTileRows, "each thread describes one row");

 public:
  // If `transposed`, the lines of the results are the tile's columns, and `Row` must be the same for all.
  __device__ Drain(const Op& op, uint8_t* shared, const Tile& tile, bool transposed)
      : op_(op),
        shared_(*reinterpret_cast<Shared*>(shared)),
        tile_(tile),
        transposed_(transposed),
        thread_(this_thread()),
        passes_(ceil_div(transposed ? tile.slabs * kSlab : tile.row_end - tile.row0, kPassLines)),
        cursor_(op.locate({tile.group, tile.row0, tile.column0})) {}

  __device__ __forceinline__ void run() const {
    if constexpr (kDescribesRows<Op>)
      shared_.rows[thread_] = op_.describe(tile_.group, tile_.row0 + min(thread_, tile_.row_end - tile_.row0 - 1));
    __syncthreads();
    op_.choose([&](auto choice) {
      if constexpr (Op::kSources > 0) {
#pragma unroll 1
        for (int pass = 0; pass < kLookahead; ++pass) request_sources(choice, pass);
      }
#pragma unroll 1
      for (int first = 0; first < passes_; first += Op::kVisits) {
#pragma unroll
        for (int pass = first; pass < first + Op::kVisits; ++pass) {
          apply(choice, pass);
          if constexpr (Op::kSources > 0) request_sources(choice, pass + kLookahead);
        }
      }
    });
  }

 private:
  __device__ int line_of(int pass) const { return pass * kPassLines + unsigned(thread_) / kLineLanes; }
  __device__ int slice() const { return unsigned(thread_) % kLineLanes / kSlabLanes * kSlab; }
  __device__ int offset() const { return unsigned(thread_) % kSlabLanes * kPack; }

  __device__ Visit visit_of(int pass) const {
    Visit visit =
        transposed_ ? Visit{slice() + offset(), line_of(pass), 0, true} : Visit{line_of(pass), slice(), offset(), true};
    visit.owned = within(visit.rows - (tile_.row_begin - tile_.row0), tile_.row_end - tile_.row_begin) &
                  (visit.columns < tile_.slabs * kSlab);
    return visit;
  }

  template <class Choice>
  __device__ __forceinline__ void request_sources(Choice choice, unsigned pass) const {
#pragma unroll
    for (int which = 0; which < Op::kSources; ++which) {
      op_.template fetch<kPack>(choice, cursor_, visit_of(pass), which, [&](bool exists, const auto* pack) {
        copy_chunk_if(exists, shared_address(&shared_.sources[pass % kLookahead][which][thread_]), pack);
      });
    }
    commit_copies();
  }

  template <class Choice>
  __device__ __forceinline__ void apply(Choice choice, unsigned pass) const {
    const int line = line_of(pass);
    Inputs<Op, kPack> inputs;
    if constexpr (Op::kSources > 0) wait_for_copies<kLookahead - 1>();
#pragma unroll
    for (int which = 0; which < Op::kSources; ++which)
      inputs.source[which] = shared_.sources[pass % kLookahead][which][thread_];
    if constexpr (kDescribesRows<Op>) inputs.row = shared_.rows[line];

    Visit visit = visit_of(pass);
    const int start = slice() + offset() - visit.offset;
    const auto values = [&](int column) { return load<Value, kPack>(shared_.results.values[line], start + column); };
    if constexpr (Op::kSumsRows) {
      const float sum = sum_lanes<kSlabLanes>(op_.apply(choice, cursor_, visit, values, inputs));
      visit.owned &= visit.offset == 0;
      op_.put_sum(cursor_, visit, sum);
    } else {
      op_.apply(choice, cursor_, visit, values, inputs);
    }
  }

  const Op& op_;
  Shared& shared_;
  const Tile& tile_;
  const bool transposed_;
  const int thread_, passes_;
  const typename Op::Cursor cursor_;
};

}  // namespace moefuse::cuda::portable
