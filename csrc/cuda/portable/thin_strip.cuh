// One warp of the thin GEMM multiplies 16 lines of packed weights by up to 16 rows, over every other step of the depth.
//
// The weights are the tensor cores' first operand, and go from global memory straight to registers. Each lane takes 16
// neighbouring bytes of two lines, and the same depths of the rows: the order within a sum does not matter. A table in
// shared memory turns a byte into values, which are then scaled in 16 bits.
#pragma once

#include "common/formats/packed.h"
#include "cuda/mma.cuh"
#include "cuda/scheduler.cuh"

namespace moefuse::cuda::portable::thin {

constexpr int kRows = 16, kBatch = 8, kBatches = kRows / kBatch;  // A batch is the rows of one instruction.
constexpr int kLaneBytes = 16, kStepBytes = 4 * kLaneBytes, kStride = 2 * kStepBytes;

using Table = uint32_t[256][kWarp];  // Each lane has a bank to itself.
using Sums = float[kBatches][4];

struct Params {
  PackedProduct packed;
  Tiling tiling;
  int column_shift;
  float unit;  // A power of two near the greatest code's value. In these units a scale is as large as its weights.
};

// a * b + c, on pairs.
template <class T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T, int kBits, bool kHasZeros>
class Strip {
  static constexpr int kEighths = kLaneBytes / kBits;  // runs of eight weights in a lane's bytes
  static constexpr int kAhead = 4 * kStride;           // bytes of each line that are on their way to L2

 public:
  // Lanes 4g to 4g + 3 have the tile's columns `column` and `column` + 8. `turn` is 0 or 1.
  __device__ Strip(const Params& params, const Tile& tile, int column, int turn)
      : params_(params),
        w_(params.packed.w),
        product_(params.packed.product),
        tile_(tile),
        column_(column),
        turn_(turn) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      starts_[i] = line(i) * w_.line_bytes();
      blocks_[i] = w_.blocks_of(tile.group, line(i));
      outers_[i] = w_.outer_of(tile.group, line(i)) * params.unit;
    }
    next_ = fetch(turn * kStepBytes);
    prefetch_codes(turn * kAhead + lane_index() % 4 * kStride);
  }

  __device__ __forceinline__ void multiply(Sums& sums, const Table& table) {
    int rows[kBatches];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int row = batch * kBatch + lane_index() / 4;
      rows[batch] = tile_.has_rows_from(row) ? gathered(product_.gather, tile_.row0 + row) : -1;
    }
#pragma unroll 1
    for (int first = turn_ * kStepBytes; first < w_.line_bytes(); first += kStride) {
      const int byte = first + lane_index() % 4 * kLaneBytes;
      const auto inputs_of = [&](int batch, int eighth) {
        return read(product_.a, byte < w_.line_bytes() ? rows[batch] : -1, byte * (8 / kBits) + 8 * eighth);
      };
      uint4 inputs = inputs_of(0, 0);
      const Step step = next_;
      next_ = fetch(first + kStride);
      if (lane_index() % 4 == 0) prefetch_codes(first + 2 * kAhead);

      Factors factors[2];
#pragma unroll
      for (int eighth = 0; eighth < kEighths; ++eighth) {
        if (eighth == 0 || (eighth == 2 && params_.column_shift == 4))
          factors[0] = factors_of(step, 0, byte, eighth / 2), factors[1] = factors_of(step, 1, byte, eighth / 2);
        const uint4 own = inputs;
        if (eighth + 1 < kEighths) inputs = inputs_of(0, eighth + 1);
        const uint4 upper = decode(step.codes[0], eighth, factors[0], table);
        const uint4 lower = decode(step.codes[1], eighth, factors[1], table);
        add(sums[0], upper, lower, own);
        if (tile_.has_rows_from(kBatch)) add(sums[1], upper, lower, inputs_of(1, eighth));
      }
    }
    if (turn_ == 1) add_extensions(sums);
  }

 private:
  // What a lane has of each line.
  struct Step {
    uint4 codes[2];
    uint32_t scales[2], zeros[2];  // The scales come as the whole word that they are in.
  };

  struct Factors {
    uint32_t scale, shift;
  };

  // For a column past the last, whose sums are ignored, any will do.
  __device__ int line(int i) const {
    return min(product_.columns.stored(tile_.column0 + settled(column_) + 8 * i), w_.rows - 1);
  }

  __device__ const uint8_t* codes_at(int i, int byte) const { return w_.line(tile_.group, 0) + (starts_[i] + byte); }

  // Past the end of a line its last bytes come again, and meet zeros.
  __device__ int clamped(int byte) const { return min(byte, w_.line_bytes() - kLaneBytes); }
  __device__ unsigned block_at(int i, int byte) const {
    return blocks_[i] + (clamped(byte) * (8 / kBits) >> params_.column_shift);
  }

  __device__ __forceinline__ Step fetch(int first) const {
    const int byte = first + lane_index() % 4 * kLaneBytes;
    Step step;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      step.codes[i] = __ldcs(reinterpret_cast<const uint4*>(codes_at(i, clamped(byte))));
      step.scales[i] = static_cast<const uint32_t*>(w_.scales)[block_at(i, byte) * w_.scale_type.bytes / 4];
      if constexpr (kHasZeros) step.zeros[i] = w_.zeros[block_at(i, byte)];
    }
    return step;
  }

  __device__ __forceinline__ void prefetch_codes(int byte) const {
    if (byte < w_.line_bytes()) prefetch(codes_at(0, byte)), prefetch(codes_at(1, byte));
  }

  __device__ __forceinline__ Factors factors_of(const Step& step, int i, int byte, int later) const {
    const unsigned first_byte = (block_at(i, byte) + later) * w_.scale_type.bytes % 4;
    const float scale = w_.scale_type.decode(step.scales[i] >> 8 * first_byte) * outers_[i];
    const float shift = kHasZeros ? (w_.usual_zero - step.zeros[i]) / (1 << (kBits - 1)) : 0;
    return {narrow_pair<T>(scale, scale), narrow_pair<T>(shift, shift)};
  }

  __device__ __forceinline__ uint4 decode(uint4 codes, int eighth, Factors factors, const Table& table) const {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const auto entry = [&](int byte) {
      return table[__byte_perm(words[byte / 4], 0, 0x4440 + byte % 4)][lane_index()];
    };
    const auto pair = [&](int i) {
      uint32_t values = kBits == 4 ? entry(4 * eighth + i)
                                   : __byte_perm(entry(8 * eighth + 2 * i), entry(8 * eighth + 2 * i + 1), 0x5410);
      if constexpr (kHasZeros)
        values = fma_pairs<T>(values, std::is_same_v<T, BFloat16> ? 0x3f803f80 : 0x3c003c00, factors.shift);
      return fma_pairs<T>(values, factors.scale, 0);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // Eight values, or zeros for row -1.
  static __device__ __forceinline__ uint4 read(const Operand& operand, int row, int64_t index) {
    return row < 0 ? uint4{} : bit_cast<uint4>(load<T, 8>(operand.data, row * operand.outer_stride + index));
  }

  // `upper` and `lower` are eight weights of each of the lane's lines.
  static __device__ __forceinline__ void add(float (&sums)[4], uint4 upper, uint4 lower, uint4 inputs) {
    multiply_add<T>(sums, {upper.x, lower.x, upper.y, lower.y}, inputs.x, inputs.y);
    multiply_add<T>(sums, {upper.z, lower.z, upper.w, lower.w}, inputs.z, inputs.w);
  }

  __device__ __forceinline__ void add_extensions(Sums& sums) const {
#pragma unroll 1
    for (const Extension& extension : product_.extensions) {
#pragma unroll 1
      for (int first = 0; first < extension.depth; first += 4 * 8) {
        const int depth = first + lane_index() % 4 * 8;
        const auto weights = [&](int i) {
          return read(extension.b, depth < extension.depth ? line(i) : -1,
                      tile_.group * extension.b.group_stride + depth);
        };
#pragma unroll
        for (int batch = 0; batch < kBatches; ++batch) {
          const int row = batch * kBatch + lane_index() / 4;
          const bool exists = depth < extension.depth && tile_.has_rows_from(row);
          add(sums[batch], weights(0), weights(1), read(extension.a, exists ? tile_.row0 + row : -1, depth));
        }
      }
    }
  }

  const Params& params_;
  const PackedMatrices& w_;
  const Product& product_;
  const Tile& tile_;
  const int column_, turn_;
  unsigned starts_[2], blocks_[2];  // of the lines: in their matrix, and among the scales
  float outers_[2];
  Step next_;
};

}  // namespace moefuse::cuda::portable::thin
