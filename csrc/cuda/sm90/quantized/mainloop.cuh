// The main loops. The operands are swapped: weights are wgmma's register operand, and the tile's rows lie on its N
// axis, so that a tile of few rows costs little.
//
// A main loop's `multiply<kBits>` adds the products of a tile of up to kRows rows onto its `Totals<kRows>`.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/sm90/quantized/weights.cuh"

namespace moefuse::cuda::sm90::quantized {

namespace gmma = cute::SM90::GMMA;
constexpr auto kAlongDepth = gmma::Major::K;

// For 32, 64 or 128 rows of T.
template <class T, int kRows>
using Wgmma = std::tuple_element_t<
    kRows / 64 + (std::is_same_v<T, int8_t>     ? 0
                  : std::is_same_v<T, BFloat16> ? 3
                                                : 6),
    std::tuple<gmma::MMA_64x32x32_S32S8S8_RS_TN, gmma::MMA_64x64x32_S32S8S8_RS_TN, gmma::MMA_64x128x32_S32S8S8_RS_TN,
               gmma::MMA_64x32x16_F32BF16BF16_RS<kAlongDepth, kAlongDepth>,
               gmma::MMA_64x64x16_F32BF16BF16_RS<kAlongDepth, kAlongDepth>,
               gmma::MMA_64x128x16_F32BF16BF16_RS<kAlongDepth, kAlongDepth>,
               gmma::MMA_64x32x16_F32F16F16_RS<kAlongDepth, kAlongDepth>,
               gmma::MMA_64x64x16_F32F16F16_RS<kAlongDepth, kAlongDepth>,
               gmma::MMA_64x128x16_F32F16F16_RS<kAlongDepth, kAlongDepth>>>;

// One instruction's sums. Of each 8 rows of the tile, lane 4g + t has rows 2t and 2t + 1, for the instruction's row g
// and then for g + 8: four registers in that order.
template <class T, int kRows>
struct Sums {
  std::conditional_t<std::is_same_v<T, int8_t>, uint32_t, float> value[kRows / 2];

  __device__ __forceinline__ void multiply(const uint32_t (&weights)[4], const uint8_t* stage, int step, bool adds) {
    const uint64_t rows = reinterpret_cast<const Slab*>(stage)->descriptor<Major::kDepth>(step);
    issue<Wgmma<T, kRows>>(weights, rows, adds, std::make_index_sequence<kRows / 2>{});
  }

  // Keeps reads of the registers after the wait that precedes this.
  __device__ __forceinline__ void settle() {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) cute::warpgroup_fence_operand(value[i]);
  }

 private:
  template <class Instruction, size_t... kIndex>
  __device__ __forceinline__ void issue(const uint32_t (&a)[4], uint64_t b, bool adds, std::index_sequence<kIndex...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b, value[kIndex]..., gmma::ScaleOut{adds});
  }
};

// Calls step(fragments, stage, step, depth) along the tile's depth.
template <class Weights, class Step>
__device__ __forceinline__ void walk_depth(Stages& stages, int blocks, Weights weights, Step step) {
#pragma unroll 1
  for (int block = 0; block < blocks; ++block, stages.advance()) {
    const uint8_t* stage = stages.wait_until_full();
    weights.load(stage);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int depth = (block * kSteps + i) * Weights::kStepDepth;
      Fragments fragments = weights.decode(stage, i, depth);
#pragma unroll
      for (int j = 0; j < 8; ++j) cute::warpgroup_fence_operand(fragments.word[j / 4][j % 4]);
      step(fragments, stage, i, depth);
    }
    // The other warpgroup fills this gap. With fragments in flight from block to block, the assembler would keep
    // registers for those of every loop at once. Nor can the next block be decoded before this wait: ptxas 13.0 then
    // overwrites fragments that wgmma is still reading.
    cute::warpgroup_wait<0>();
    stages.release();
  }
}

// Sums the whole depth at once: 16-bit inputs, or int8 ones with a scale for each column and no offset.
template <class T, bool kTransposes = false>
struct WholeDepth {
  using Input = T;
  static constexpr bool kTransposed = kTransposes, kIntegerSums = std::is_same_v<T, int8_t>;
  static constexpr int kMostRows = kTileRows;

  template <int kRows>
  using Totals = Sums<T, kRows>;

  template <int kBits, int kRows>
  static __device__ __forceinline__ void multiply(Totals<kRows> (&sums)[2], Stages& stages, const Params& params,
                                                  const Tile& tile, int warp) {
    using Weights =
        std::conditional_t<kIntegerSums, IntegerWeights<kBits>,
                           std::conditional_t<kTransposed, TransposedWeights<T, kBits>, HalfWeights<T, kBits>>>;
    walk_depth(stages, stages.blocks(tile), Weights(params, tile, warp),
               [&](const Fragments& fragments, const uint8_t* stage, int step, int) {
                 cute::warpgroup_arrive();
#pragma unroll
                 for (int i = 0; i < 2; ++i) sums[i].multiply(fragments.word[i], stage, step, true);
                 cute::warpgroup_commit_batch();
                 cute::warpgroup_wait<1>();
               });
    for (auto& each : sums) each.settle();
  }
};

// For int8 inputs with offsets or several spans: each span's exact integer sums are scaled into a total.
struct SpanBySpan {
  using Input = int8_t;
  static constexpr bool kTransposed = false, kIntegerSums = false;
  static constexpr int kMostRows = kTileRows / 2;  // There are two sets of sums.

  template <int kRows>
  using Totals = Sums<float, kRows>;

  template <int kBits, int kRows>
  static __device__ __forceinline__ void multiply(Totals<kRows> (&sums)[2], Stages& stages, const Params& params,
                                                  const Tile& tile, int warp) {
    const bool has_offset = params.product.w.offset != nullptr;
    Sums<int8_t, kRows> products[2] = {};
    int row_sums[kRows / kWarp] = {};  // of the inputs, which is what an offset multiplies
    SpanFactors<kBits> factors(params);
    walk_depth(stages, stages.blocks(tile), IntegerWeights<kBits>(params, tile, warp),
               [&](const Fragments& fragments, const uint8_t* stage, int step, int depth) {
                 const bool starts = factors.starts(step, depth);
                 cute::warpgroup_arrive();
#pragma unroll
                 for (int i = 0; i < 2; ++i) products[i].multiply(fragments.word[i], stage, step, !starts);
                 cute::warpgroup_commit_batch();
                 if (starts) factors.read(params, stage, warp);
                 if (has_offset) sum_rows(row_sums, stage, step);
                 if (!within(factors.end - 1 - depth, kSpanMultiple)) return cute::warpgroup_wait<1>();

                 cute::warpgroup_wait<0>();
#pragma unroll
                 for (int i = 0; i < 2; ++i) {
                   products[i].settle();
#pragma unroll
                   for (int j = 0; j < kRows / 2; ++j) {
                     sums[i].value[j] += factors.scale[i][j / 2 % 2] * integer_unit(kBits) * int(products[i].value[j]);
                   }
                 }
                 if (has_offset) add_offsets(sums, row_sums, factors.offset);
               });
  }

 private:
  // Lane l has rows l, l + 32 and so on.
  template <int kCount>
  static __device__ __forceinline__ void sum_rows(int (&row_sums)[kCount], const uint8_t* stage, int step) {
    const int lane = fresh_lane();
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int4 chunk = reinterpret_cast<const int4*>(stage)[Slab::index(i / 2 * kWarp + lane, 2 * step + i % 2)];
      for (const int word : {chunk.x, chunk.y, chunk.z, chunk.w})
        row_sums[i / 2] = __dp4a(word, 0x01010101, row_sums[i / 2]);
    }
  }

  template <int kCount>
  static __device__ __forceinline__ void add_offsets(Totals<kCount * kWarp> (&sums)[2], int (&row_sums)[kCount],
                                                     const float (&offset)[2][2]) {
    const int t = fresh_lane() % 4;
#pragma unroll
    for (int j = 0; j < kCount * kWarp / 4; ++j) {
      const int row = j / 2 * 8 + j % 2;
      const float sum = __shfl_sync(kAllLanes, float(row_sums[row / kWarp]), row % kWarp + 2 * t);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i / 2].value[j / 2 * 4 + i % 2 * 2 + j % 2] += offset[i / 2][i % 2] * sum;
    }
    for (int& each : row_sums) each = 0;
  }
};

}  // namespace moefuse::cuda::sm90::quantized
