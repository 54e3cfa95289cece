// The consumers for blocks of 32, which are too narrow for wgmma's M axis. A warpgroup computes y = x · W for the whole
// strip and every other slab of samples.
#pragma once

#include "cuda/sm90/block_sparse/product_pipeline.cuh"
#include "cuda/sm90/drain.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kOwnSlabs = kMaxSlabs / kConsumerGroups;

// Stores a warpgroup's results, in whose columns the strip of the second slab follows that of the first.
template <class T>
struct StoreSlabs : Store::Op<T> {
  struct Cursor {
    DenseResult::Cursor corner;
    int samples_left;
  };

  int samples;

  __device__ StoreSlabs(const Store& store, int samples) : Store::Op<T>(store), samples(samples) {}

  __device__ Cursor locate(Corner corner) const { return {Store::Op<T>::locate(corner), samples - corner.row}; }

  template <class Values, int V>
  __device__ __forceinline__ void apply(std::nullptr_t, Cursor cursor, Visit visit, Values values,
                                        const Inputs<StoreSlabs, V>&) const {
    const int rows = visit.rows + unsigned(visit.columns) / kStripWidth * kConsumerGroups * kSlab;
    const Visit moved = {rows, visit.columns & (kStripWidth - 1), visit.offset, rows < cursor.samples_left};
    Store::Op<T>::template apply<V>(nullptr, cursor.corner, moved, values, {});
  }
};

template <class T, Major kW, Major kX>
__device__ __forceinline__ void consume(ProductShared<kNarrow>& shared, const ProductParams& params, int warp) {
  const int group = warp / 4;
  const auto& stage = shared.stages[0];
  const Descriptor<kX, kX == Major::kDepth ? kNarrow : kSlab> first_x(&stage.x[group]);
  const Descriptor<kW, kNarrow> first_w(stage.w);
  const StoreSlabs<T> op(params.store, params.samples);
  Drain<StoreSlabs<T>, kX == Major::kOuter> drain(op, shared.staging[group], group, warp % 4);
  NarrowSums sums[kOwnSlabs][kMostParts];
  TileQueue::Position position;
  Ring<ProductShared<kNarrow>::kSlots> ring;

  for (;;) {
    const Tile tile = shared.queue.pop(position);
    const float scale = params.strips.summary->scale;

    unsigned started = 0;  // the parts that have sums
    const auto multiply = [&](auto slabs) {
#pragma unroll 1
      for (int index = 0; index < tile.blocks; ++index, ring.advance()) {
        const auto x = first_x + ring.slot() * sizeof(stage);
        const auto w = first_w + ring.slot() * sizeof(stage);
        shared.full[ring.slot()].wait(ring.full_parity());
        const unsigned parts = uniform(shared.parts[ring.slot()]);
#pragma unroll
        for (int part = 0; part < kMostParts; ++part) {
          if (!(parts >> part & 1)) continue;
          cute::warpgroup_arrive();
#pragma unroll
          for (int i = 0; i < kNarrow / 16 * slabs; ++i) {
            const int step = i / slabs, slab = i % slabs;
            sums[slab][part].multiply<T, kX, kW>((x + slab * kConsumerGroups * sizeof(stage.x[0])).at(step),
                                                 (w + part * sizeof(stage.w[0])).at(step),
                                                 step > 0 || started >> part & 1);
          }
          cute::warpgroup_commit_batch();
        }
        started |= parts;
        if (index < drain.steps()) drain.step(index);
        cute::warpgroup_wait<1>();  // Every step has a batch, so the previous step is done.
        if (index > 0) shared.release(ring.previous_slot());
      }
    };
    tile.slabs > 2 ? multiply(std::integral_constant<int, 2>{}) : multiply(std::integral_constant<int, 1>{});
#pragma unroll
    for (int i = 0; i < kMostParts * kOwnSlabs; ++i) sums[i / kMostParts][i % kMostParts].wait();
    if (tile.blocks > 0) shared.release(ring.previous_slot());
#pragma unroll 1
    for (int step = tile.blocks; step < drain.steps(); ++step) drain.step(step);
    if (tile.done()) return;

    const int slabs = ceil_div(max(tile.slabs - group, 0), kConsumerGroups);
    drain.begin({0, tile.column0, tile.column0, params.samples, tile.row0, slabs * kStripWidth / kSlab});
    constexpr int kPairs = kNarrow / 4;  // of each `NarrowSums`
    const auto pair = [&](int i) {
      const float* values = sums[i / (kMostParts * kPairs)][i / kPairs % kMostParts].value + i % kPairs * 2;
      return float2{values[0], values[1]};
    };
    if (started == (1 << kMostParts) - 1 && !params.bias && scale == 1) {
      drain.take(pair);
      continue;
    }
    Pack<T, 2> bias[kStripWidth / kChunk];
#pragma unroll
    for (int i = 0; i < kStripWidth / kChunk; ++i) {
      const bool exists = params.bias && tile.has_rows_from(i * kChunk);
      bias[i] = exists ? load<T, 2>(params.bias, tile.row0 + i * kChunk + lane_index() % 4 * 2) : Pack<T, 2>{};
    }
    drain.take([&](int i) {
      const float2 sum = started >> i / kPairs % kMostParts & 1 ? pair(i) : float2{};
      const Pack<T, 2> own = bias[i % (kMostParts * kPairs) / 2];
      return float2{scale * sum.x + own[0], scale * sum.y + own[1]};
    });
  }
}

}  // namespace moefuse::cuda::sm90::block_sparse
