// The softmax gradient, described without torch.
#pragma once

#include "common/pack.h"

namespace moefuse {

// front = the sum of grad * y over a row. Both are dense stacks of [height, width] matrices, of which only the top left
// [valid_height, valid_width] is data.
struct SoftmaxGrad {
  static constexpr int kBand = 16;  // the NZ layout stores a matrix as bands of this many columns, one after another

  int64_t rows;  // of all matrices
  int64_t height, width, valid_height, valid_width;
  bool nz;
  Floats grad, y;
  Floats front = {};  // [rows, copies]; optional
  int copies = 1;
  Floats out = {};  // (grad - front) * y, at the places of the data; optional

  MOEFUSE_INLINE int64_t data_in(int64_t row) const {
    return valid_height == height || row % height < valid_height ? valid_width : 0;
  }

  // An element lies at start(row) + offset(column).
  MOEFUSE_INLINE int64_t start(int64_t row) const { return row * width - (nz ? row % height * (width - kBand) : 0); }
  MOEFUSE_INLINE int64_t offset(int64_t column) const {
    return nz ? (column & -kBand) * height + (column & (kBand - 1)) : column;
  }
};

}  // namespace moefuse
