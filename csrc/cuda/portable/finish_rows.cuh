// The simplest way through an epilogue: one value at a time.
#pragma once

#include "common/epilogue/epilogue.h"
#include "cuda/scheduler.cuh"

namespace moefuse::cuda::portable {

// Hands a tile's sums from `row0` on, which lie in shared memory, to the epilogue, a row to a warp. An epilogue
// that sums no rows may be given only the offsets from `first` to `end` of each slice.
template <class T, int kRows, int kStride, class Op>
__device__ void finish_rows(const float (&results)[kRows][kStride], const Problem& product, const Tile& tile, int row0,
                            const Op& op, int first = 0, int end = kSlab) {
  using Value = typename Op::Value;
  const bool has_bias = product.bias && tile.group < product.groups;
  for (int line = threadIdx.x / kWarp; line < min(kRows, tile.row_end - row0); line += blockDim.x / kWarp) {
#pragma unroll 1
    for (int slice = 0; slice < tile.slabs * kSlab; slice += Op::kSlabs * kSlab) {
      const auto values = [&](int offset) {
        const int column = product.columns.stored(tile.column0 + slice + offset);
        float value = tile.fill + results[line][slice + offset];
        if (has_bias && column < product.columns.count) {
          value += load<T, 1>(product.bias, int64_t{tile.group} * product.columns.count + column)[0];
        }
        return Pack<Value, 1>{narrow<Value>(value)};
      };
      const Corner corner = {tile.group, row0 + line, tile.column0 + slice};
      [[maybe_unused]] float sum = 0;
#pragma unroll 1
      for (int offset = first + lane_index(); offset < end; offset += kWarp)
        sum += apply_directly(op, corner, offset, values);
      if constexpr (Op::kSumsRows) op.put_sum(op.locate(corner), {0, 0, 0, lane_index() == 0}, sum_lanes(sum));
    }
  }
}

}  // namespace moefuse::cuda::portable
