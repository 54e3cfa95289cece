// Fills the stages of a quantised product. The weights are read in place, in any of their layouts.
#pragma once

#include "cuda/portable/loaders.cuh"
#include "cuda/portable/weights.cuh"

namespace moefuse::cuda::portable {

// Finds a column in the first line of a group's weights.
template <int kBits>
struct PlaceInWeights {
  const QuantizedWeights& w;
  const uint8_t* matrix;

  __device__ const uint8_t* operator()(unsigned column) const {
    const unsigned byte = column / (8 / kBits), panel = byte >> w.panel_shift;
    return matrix + panel * w.panel_stride + (byte - (panel << w.panel_shift));
  }
};

// A thread copies one chunk of a stage's scales and one of its offsets.
template <class Stage>
class FactorLoader {
  static constexpr int kChunk = kChunkBytes / sizeof(float), kLineChunks = Stage::Weights::kLineElements / kChunk;

 public:
  __device__ FactorLoader(const QuantizedProduct& product, const Tile& tile)
      : w_(product.w), chunk_(this_thread()), copies_(!scales_last(product) && chunk_ < Stage::kDepth) {
    const int line = chunk_ / kLineChunks * kSpanMultiple + (Stage::kTransposed ? tile.column0 : 0);
    column_ = chunk_ % kLineChunks * kChunk + (Stage::kTransposed ? 0 : tile.column0);
    span_ = line / w_.span, in_span_ = line % w_.span;
    first_span_ = int64_t{tile.group} * w_.spans;
  }

  __device__ __forceinline__ void load(uint32_t stage) {
    const bool real = span_ < w_.spans && column_ < w_.width;
    const int64_t index = (first_span_ + span_) * w_.width + column_;
    const uint32_t place = stage + chunk_ * kChunkBytes;
    if (copies_ && w_.scale) copy_chunk(place + offsetof(Stage, scales), w_.scale + index, real);
    if (copies_ && w_.offset) copy_chunk(place + offsetof(Stage, offsets), w_.offset + index, real);
    if constexpr (Stage::kTransposed) {
      column_ += Stage::kDepth;
    } else {
#pragma unroll
      for (int run = 0; run < Stage::kDepth / kSpanMultiple; ++run) {
        in_span_ += kSpanMultiple;
        if (in_span_ >= w_.span) in_span_ = 0, ++span_;
      }
    }
  }

 private:
  const QuantizedWeights& w_;
  const unsigned chunk_;
  const bool copies_;
  int64_t first_span_;
  int column_, span_, in_span_;
};

template <class Stage>
__device__ __forceinline__ auto loader_of_weights(const QuantizedWeights& w, const Tile& tile) {
  using P = typename Stage::Weights;
  const PlaceInWeights<Stage::kBits> place{w, w.data + tile.group * w.group_stride};
  if constexpr (Stage::kTransposed) {
    return LengthwiseLoader<P, decltype(place)>(place, w.line_stride, 0, w.width, [&](int line) {
      return tile.column0 + line < w.height ? tile.column0 + line : -1;
    });
  } else {
    return CrosswiseLoader<P, false>(place, w.line_stride, w.width, 0, w.height, {},
                                     [&](int column) { return tile.column0 + column; });
  }
}

// Calls `multiply(stage, depth)` for each block of the tile's depth, and leaves the shared memory free.
template <class Stage, class Multiply>
__device__ __forceinline__ void walk_depth(const QuantizedProduct& product, const Tile& tile, uint8_t* shared,
                                           Multiply multiply) {
  constexpr int kStages = kSharedBytes / sizeof(Stage), kInputBytes = sizeof(typename Stage::Input);
  static_assert(kStages >= 3, "two blocks should be in flight");
  const int end = tile.depth_end;
  if (end == 0) return;
  LengthwiseLoader<typename Stage::Rows, PlaceInLine<kInputBytes>> rows(
      {product.a, 0}, product.a.outer_stride * kInputBytes, 0, end,
      [&](int line) { return source_row(tile, product.gather, line); });
  auto weights = loader_of_weights<Stage>(product.w, tile);
  FactorLoader<Stage> factors(product, tile);

  const auto load = [&](int stage, int depth) {
    const uint32_t address = shared_address(shared) + stage * sizeof(Stage);
    const auto load_panels = [&](auto block) {
      constexpr Block kBlock = decltype(block)::value;
      weights.template load<kBlock>(address + offsetof(Stage, weights), depth);
      rows.template load<kBlock>(address + offsetof(Stage, rows), depth);
    };
    if (depth + Stage::kDepth < end) {
      load_panels(std::integral_constant<Block, Block::kInner>{});
    } else if (depth < end) {
      load_panels(std::integral_constant<Block, Block::kEdge>{});
    }
    factors.load(address);
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) load(stage, stage * Stage::kDepth);
#pragma unroll 1
  for (int depth = 0, stage = 0, spent = kStages - 1; depth < end; depth += Stage::kDepth) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load(spent, depth + (kStages - 1) * Stage::kDepth);
    multiply(reinterpret_cast<const Stage*>(shared)[stage], depth);
    spent = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  wait_for_copies<0>();
  __syncthreads();
}

}  // namespace moefuse::cuda::portable
