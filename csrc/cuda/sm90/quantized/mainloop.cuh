// The main loops. The operands are swapped: weights are wgmma's register operand, and the tile's rows lie on its N
// axis, so that a tile of few rows costs little.
//
// A main loop's `multiply<kBits>` adds the products of a tile of up to kRows rows onto its `Totals<kRows>`, in which 1
// is worth `unit(bits)`. kRows is kMostRows, or a multiple of kRowStep up to kLowRows.
#pragma once

#include "cuda/sm90/quantized/sums.cuh"
#include "cuda/sm90/quantized/weights.cuh"

namespace moefuse::cuda::sm90::quantized {

// Walks along the tile's depth, of at least one block, in batches of kBatch steps. `issue(fragments, stage, step,
// depth)` starts a batch's products, and says whether it wants `collect()` to be called once they are finished.
//
// A batch costs a fixed wait however few the rows, so it should be a whole line where the registers allow.
// With kOverlaps they allow a batch to be decoded while the one before it runs.
template <int kBatch, bool kOverlaps, class Weights, class Issue, class Collect>
__device__ __forceinline__ void walk_depth(Stages& stages, int blocks, Weights weights, Issue issue, Collect collect) {
  constexpr int kDepth = Weights::kBlockSteps * Weights::kStepDepth;
  const uint8_t* stage = stages.wait_until_full();
  weights.load(stage, 0);
  int depth = 0;
#pragma unroll 1
  do {
    bool collects;
#pragma unroll
    for (int step = 0; step < Weights::kBlockSteps; step += kBatch) {
      Fragments fragments[kBatch];
      weights.decode(fragments, stage, step, depth);
#pragma unroll
      for (int i = 0; i < 8 * kBatch; ++i) cute::warpgroup_fence_operand(fragments[i / 8].word[i / 4 % 2][i % 4]);
      collects = issue(fragments, stage, step, depth + step * Weights::kStepDepth);
      if (step + kBatch == Weights::kBlockSteps) break;
      if (collects || !kOverlaps) {
        cute::warpgroup_wait<0>();
        if (collects) collect();
      } else {
        cute::warpgroup_wait<1>();
      }
    }
    Barrier& empty = stages.empty();
    stages.advance();
    depth += kDepth;
    if (--blocks > 0) weights.load(stage = stages.wait_until_full(), depth);
    // The other warpgroup fills this gap. With fragments in flight from block to block, the assembler would keep
    // registers for those of every loop at once. Nor can the next block be decoded before this wait: ptxas 13.0 then
    // overwrites fragments that wgmma is still reading.
    cute::warpgroup_wait<0>();
    Stages::release(empty);
    if (collects) collect();
  } while (blocks > 0);
}

template <class Totals, int kBatch>
__device__ __forceinline__ void issue_batch(Totals (&sums)[2], const Fragments (&fragments)[kBatch],
                                            const uint8_t* stage, int step, bool adds) {
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < 2 * kBatch; ++i)
    sums[i % 2].multiply(fragments[i / 2].word[i % 2], stage, step + i / 2, adds || i >= 2);
  cute::warpgroup_commit_batch();
}

// Sums the whole depth at once: 16-bit inputs, or int8 ones with a scale for each column and no offset.
template <class T, bool kTransposes = false>
struct WholeDepth {
  using Input = T;
  static constexpr bool kTransposed = kTransposes, kIntegerSums = std::is_same_v<T, int8_t>;
  static constexpr int kMostRows = kTileRows, kRowStep = kTransposed ? 32 : 16;

  template <int kRows>
  using Totals = Sums<T, kRows>;

  static __device__ float unit(int bits) { return kIntegerSums ? integer_unit(bits) : kTransposed ? 1 : kHalfUnit<T>; }

  template <int kBits, int kRows>
  static __device__ __forceinline__ void multiply(Totals<kRows> (&sums)[2], Stages& stages, const Params& params,
                                                  const Tile& tile, int warp) {
    using Weights =
        std::conditional_t<kIntegerSums, IntegerWeights<kBits>,
                           std::conditional_t<kTransposed, TransposedWeights<T, kBits>, HalfWeights<T, kBits>>>;
    const auto issue = [&](const auto& fragments, const uint8_t* stage, int step, int) {
      issue_batch(sums, fragments, stage + step / kSteps * params.tiling.rows * kLineBytes, step % kSteps, true);
      return false;
    };
    constexpr bool kOverlaps = kTransposed || kRows <= kLowRows;
    walk_depth<kTransposed ? 1 : kSteps, kOverlaps>(stages, params.blocks, Weights(params, tile, warp), issue, [] {});
    for (auto& each : sums) each.settle();
  }
};

// For int8 inputs with offsets or several spans: each span's exact integer sums are scaled into a total. Spans must
// start with a batch.
template <int kBatch>
struct SpanBySpan {
  using Input = int8_t;
  static constexpr bool kTransposed = false, kIntegerSums = false;
  static constexpr int kMostRows = kLowRows;  // There are two sets of sums.
  static constexpr int kRowStep = kBatch == kSteps ? 16 : 32;

  template <int kRows>
  using Totals = Sums<float, kRows>;

  static __device__ float unit(int) { return 1; }

  template <int kBits, int kRows>
  static __device__ __forceinline__ void multiply(Totals<kRows> (&sums)[2], Stages& stages, const Params& params,
                                                  const Tile& tile, int warp) {
    using Weights = IntegerWeights<kBits>;
    const bool has_offset = params.product.w.offset != nullptr;
    Sums<int8_t, kRows> products[2] = {};
    int row_sums[ceil_div(kRows, kWarp)] = {};  // of the inputs, which is what an offset multiplies
    SpanFactors<kBits> factors(params);

    const auto issue = [&](const auto& fragments, const uint8_t* stage, int step, int depth) {
      const bool starts = factors.starts(step, depth);
      issue_batch(products, fragments, stage, step, !starts);
      if (has_offset) {
        if (starts) factors.template read<false>(params, stage, warp);
        sum_rows(row_sums, stage, step);
      } else if (starts) {
        factors.template read<true>(params, stage, warp);
      }
      // No product waits for these reads, and the stage's release must not overtake them.
      if (starts || has_offset) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      return within(factors.end - 1 - depth, kBatch * Weights::kStepDepth);
    };
    const auto collect = [&] {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        products[i].settle();
#pragma unroll
        for (int j = 0; j < kRows / 2; ++j)
          sums[i].value[j] += factors.scale[i][j / 2 % 2] * integer_unit(kBits) * int(products[i].value[j]);
      }
      if (has_offset) add_offsets(sums, row_sums, factors.offset);
    };
    walk_depth<kBatch, true>(stages, params.blocks, Weights(params, tile, warp), issue, collect);
  }

 private:
  // Lane l has rows l, l + 32 and so on.
  template <int kCount>
  static __device__ __forceinline__ void sum_rows(int (&row_sums)[kCount], const uint8_t* stage, int step) {
    const int lane = fresh_lane();
#pragma unroll 1
    for (int first = 2 * step; first < 2 * (step + kBatch); first += 2) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const int4 chunk = reinterpret_cast<const int4*>(stage)[Slab::index(i / 2 * kWarp + lane, first + i % 2)];
        for (const int word : {chunk.x, chunk.y, chunk.z, chunk.w})
          row_sums[i / 2] = __dp4a(word, 0x01010101, row_sums[i / 2]);
      }
    }
  }

  template <int kRows, int kCount>
  static __device__ __forceinline__ void add_offsets(Totals<kRows> (&sums)[2], int (&row_sums)[kCount],
                                                     const float (&offset)[2][2]) {
    const int t = fresh_lane() % 4;
#pragma unroll
    for (int j = 0; j < kRows / 4; ++j) {
      const int row = j / 2 * 8 + j % 2;
      const float sum = __shfl_sync(kAllLanes, float(row_sums[row / kWarp]), row % kWarp + 2 * t);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i / 2].value[j / 2 * 4 + i % 2 * 2 + j % 2] += offset[i / 2][i % 2] * sum;
    }
    for (int& each : row_sums) each = 0;
  }
};

}  // namespace moefuse::cuda::sm90::quantized
