// LoRA's thin products with one factor, in one pass over the wide rows, described without torch.
#pragma once

#include "common/routing.h"

namespace moefuse {

// A factor or its gradient, as [experts, rank, width], in any float type and layout.
struct Factor {
  Floats values = {};
  int64_t group_stride = 0, rank_stride = 0, column_stride = 0;

  bool has_short_offsets(int rank, int width) const { return (rank * rank_stride + width * column_stride) >> 31 == 0; }
  MOEFUSE_INLINE int offset(int rank, int column) const {
    return rank * int(rank_stride) + column * int(column_stride);
  }
  MOEFUSE_INLINE int64_t index(int group, int rank, int column) const {
    return group * group_stride + offset(rank, column);
  }
};

// Either result may be absent.
struct LowRank {
  DType dtype;  // of `wide`, `thin` and `partner`; the factor is rounded to it
  Order order;  // whose `tokens` gather `wide`
  int width, rank;
  Operand wide;

  // thin[row] = factor[expert] x wide[row], and zeros past the last group.
  Factor factor;
  void* thin = nullptr;  // [rows, rank]

  // gradient[expert] = the sum over its rows of (row_weights[row] * partner[row]) x wide[row].
  Factor gradient = {};
  const void* partner = nullptr;       // [rows, rank]
  const float* row_weights = nullptr;  // 1 if absent
};

}  // namespace moefuse
