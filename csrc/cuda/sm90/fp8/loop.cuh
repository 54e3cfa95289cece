// The main loop for FP8 operands, whose scales may change with every block of 128 along the depth.
//
// A second accumulator, into which each block's sums are scaled, would halve the tile and leave no room for the
// pipelined epilogue. So the one accumulator counts in the current block's units, and is converted where those change.
// The other warpgroup has the tensor cores meanwhile. LoRA's blocks have 16-bit operands, and units of 1.
#pragma once

#include "common/fp8.h"
#include "cuda/sm90/walk.cuh"

namespace moefuse::cuda::sm90 {

template <class Result>
class Fp8Loop : public Walk {
 public:
  using T = Result;
  static constexpr Feed kFeed = Feed::kFp8;
  static constexpr Major kA = Major::kDepth, kB = Major::kDepth;

  struct Arguments {
    RowScales a;
    ColumnScales b;
  };

  __device__ Fp8Loop(Shared& shared, const Params& params, const Arguments& scales, int warp)
      : Walk(shared, params, warp), scales_(scales) {}

  __device__ __forceinline__ void start(const Tile& tile) {
    Walk::start(tile);
    row_ = min(settled(tile.row0 + warp_ * kWarpRows) + int(settled(threadIdx.x) % kWarpRows), tile.row_end - 1);
    const int32_t* index = params_.product.gather.index;
    if (index && tile.blocks > 0 && tile.has_rows_from(0)) row_ = index[row_];
  }

  template <class Sums>
  __device__ __forceinline__ void multiply_until(Sums& accumulator, const Tile& tile, int end) {
    const int own = params_.own_blocks(tile);
    with_slabs(accumulator, tile, [&](auto slabs) MOEFUSE_INLINED {
      constexpr int kSlabs = decltype(slabs)::value;
#pragma unroll 1
      for (; block_ < min(end, own); ++block_) {
        if (kSlabs > 0 && block_ > 0) convert<kSlabs>(accumulator, next_unit());
        await_stage();
        multiply<E4m3, kA, kB, kSlabs>(accumulator);
        next_stage();
        if (kSlabs > 0) fetch_scales(tile, own);
      }
#pragma unroll 1
      for (; block_ < end; ++block_) {
        if (kSlabs > 0) convert<kSlabs>(accumulator, 1);
        await_stage();
        multiply<T, kA, kB, kSlabs>(accumulator);
        next_stage();
      }
    });
  }

  template <int kWidest>
  __device__ __forceinline__ void finish(Accumulator<kWidest>& accumulator, const Tile& tile) {
    Walk::finish(accumulator, tile);
    if (tile.blocks > 0) convert<kWidest>(accumulator, 1);
  }

 private:
  // Lanes 0 to 15 each follow the scales of one of the warp's rows, and the next four those of a slab.
  static constexpr int kWarpRows = kSlab / 4;
  static __device__ bool has_row() { return lane_index() < kWarpRows; }

  // They are needed one block later.
  __device__ __forceinline__ void fetch_scales(const Tile& tile, int own) {
    const Product& product = params_.product;
    if (block_ == 0) {
      const int column = product.columns.stored(tile.column0 + lane_index() % kMaxSlabs * kSlab);
      const unsigned row = product.gather.index ? min(unsigned(row_), product.gather.size - 1) : row_;
      scale_ = has_row() ? scales_.a.data + tile.depth0 / kBlockDepth * scales_.a.block_stride + row
                         : scales_.b.of(tile.group, min(column, product.columns.count - 1));
      unit_ = has_row() || scales_.b.data ? *scale_ : 1;
      greatest_ = 0x1p-80f;
    }
    scale_ += has_row() ? scales_.a.block_stride : scales_.b.depth_stride;
    next_ = block_ + 1 < own && (has_row() || scales_.b.data) ? *scale_ : 1;
  }

  // In the units of a block that is all zeros, or nearly, the sums would overflow. Such a block counts as 2^-40 of the
  // greatest before it.
  __device__ __forceinline__ float next_unit() {
    greatest_ = fmaxf(greatest_, fabsf(unit_));
    const float least = greatest_ * 0x1p-40f;
    return fabsf(next_) < least ? least : next_;
  }

  template <int kSlabs, class Sums>
  __device__ __forceinline__ void convert(Sums& accumulator, float unit) {
    if (__all_sync(kAllLanes, unit == unit_)) return;
    const float factor = unit == unit_ ? 1 : __fdividef(unit_, unit);
    unit_ = unit;
    const float upper = from_lane(factor, lane_index() / 4), lower = from_lane(factor, lane_index() / 4 + 8);
    float by_slab[kMaxSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) by_slab[slab] = from_lane(factor, kWarpRows + slab);
    accumulator.wait();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) accumulator.scale(slab, upper * by_slab[slab], lower * by_slab[slab]);
  }

  const Arguments& scales_;
  const float* scale_ = nullptr;
  int row_ = 0;
  float unit_ = 1, next_ = 1, greatest_ = 0;
};

}  // namespace moefuse::cuda::sm90
