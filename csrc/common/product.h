// A grouped matrix product, described without torch. What becomes of its values is an epilogue's business.
#pragma once

#include "common/pack.h"

namespace moefuse {

// Columns are loaded, multiplied and handed to epilogues in slabs of this many.
constexpr int kSlab = 64;

// The axis that the groups divide among themselves.
enum class Split : int {
  kRows,   // [M, K] x [E, K, N] -> [M, N]
  kDepth,  // [M, K] x [K, N] -> [E, M, N]
  kNone,   // [E, M, K] x [E, K, N] -> [E, M, N]
};

// One factor. Its "outer" axis is the one that the result keeps: rows of A, columns of B. Strides count elements.
struct Operand {
  const void* data;
  int64_t group_stride, outer_stride, depth_stride;
};

// Picks A's rows along the split axis: position i reads row `index[i]` of `size`, and zeros if there is no such row.
struct Gather {
  const int32_t* index = nullptr;
  int size = 0;
};

// The row that `row` stands for, or -1.
MOEFUSE_INLINE int gathered(Gather gather, int row) {
  return !gather.index ? row : within(gather.index[row], gather.size) ? gather.index[row] : -1;
}

// The order in which the result's columns are computed. It is the stored order, unless the columns are a gate half and
// an up half: then slabs come from the two halves in turn, so that each gate meets its up value in one slice.
struct Columns {
  int count;
  bool halves = false;

  MOEFUSE_INLINE bool is_up(int position) const { return halves && unsigned(position) / kSlab % 2; }
  MOEFUSE_INLINE int computed() const { return halves ? 2 * round_up(count / 2, kSlab) : count; }

  // Past the end of a half, this names a column that the epilogue will ignore, and perhaps none.
  MOEFUSE_INLINE int stored(int position) const {
    if (!halves) return position;
    const unsigned slab = unsigned(position) / kSlab;
    return slab % 2 * (count / 2) + slab / 2 * kSlab + unsigned(position) % kSlab;
  }
};

// More depth for a product that is split by rows, as LoRA gives it: a x b is added to the sums.
// This `a` is never gathered.
struct Extension {
  int depth = 0;
  Operand a = {}, b = {};
};

// Groups that are about to have rows, known before `ends` is.
struct Forecast {
  Indices groups;
  int count = 0;
};

// The groups that one launch computes. Rows past the last group count as one group more.
struct Window {
  int first = 0, count = 1 << 30;

  MOEFUSE_INLINE bool holds(int group) const { return within(group - first, count); }
};

// What every kind of product has, and every kernel honours: all but the right factor.
struct Problem {
  DType dtype;  // of the operands and the bias
  Split split;
  int groups, rows, depth;
  Columns columns;
  Indices ends;  // where each group ends on the split axis
  Operand a;
  Gather gather = {};
  const void* bias = nullptr;  // [groups, columns]
  bool zero_rest = false;      // whether rows past the last group reach the epilogue, as zeros
  bool tf32 = false;           // whether fp32 operands may be rounded to TF32

  int stripe = 1 << 30;  // about how many columns all the groups should finish before any goes on

  bool is_empty() const { return rows == 0 || columns.count == 0 || (groups == 0 && !zero_rest); }
};

// A product of two float operands.
struct Product : Problem {
  static constexpr int kExtensions = 2;

  Operand b;
  const void* b_up = nullptr;  // With `halves`: the up half of B, if it lies apart. It has the strides of `b`.
  Extension extensions[kExtensions] = {};
  Window window = {};

  // For products so short that the wait for the previous kernel matters. Neither changes the result.
  Forecast forecast = {};     // like B, older than the previous kernel
  bool ends_settled = false;  // whether `ends` is older than the previous kernel

  // In bytes, how far the up half of B lies from where it would if it followed the gates.
  MOEFUSE_INLINE int64_t up_gap() const {
    if (!b_up) return 0;
    const int64_t gates = columns.count / 2 * b.outer_stride * size_of(dtype);
    return reinterpret_cast<intptr_t>(b_up) - reinterpret_cast<intptr_t>(b.data) - gates;
  }
};

}  // namespace moefuse
