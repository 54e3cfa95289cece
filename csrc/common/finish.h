// The steps around a grouped GEMM that is PyTorch's. Its operands and results are bfloat16.
#pragma once

#include "common/product.h"

namespace moefuse {

// Gives the groups' ends as PyTorch's kernel takes them. It trusts them, so malformed ones become zeros.
struct CopyEnds {
  int groups, rows;
  Indices ends;
  int32_t* out;
};

// Writes what PyTorch's kernel may leave out of a dense result: zeros for the rows past the last group or, where the
// groups split the depth, for the matrices of empty ones. With malformed ends all of it is NaN.
struct FillGaps {
  Problem product;
  void* out;
};

// A product whose sums are already in memory, as a few terms, and only await the bias and an epilogue.
struct SummedProduct : Problem {
  static constexpr int kTerms = 3;

  // Dense, [rows, count]. It adds to the product's columns from `first` on.
  struct Term {
    const void* data = nullptr;
    int first = 0, count = 0;
  } terms[kTerms] = {};
};

}  // namespace moefuse
