// A product's result in memory, with no gaps.
#pragma once

#include "common/epilogue/epilogue.h"

namespace moefuse {

// In a transposed result, the V values of a visit run down a column instead of along a row.
struct DenseResult {
  Floats data;
  int64_t group_stride;  // 0 where the groups share one matrix
  int row_stride, column_stride;
  int columns;

  static DenseResult of(const Problem& product, Floats data, bool transposed = false) {
    const int rows = product.rows, columns = product.columns.count;
    const int64_t group_stride = product.split == Split::kRows ? 0 : int64_t{rows} * columns;
    return {data, group_stride, transposed ? 1 : columns, transposed ? rows : 1, columns};
  }

  static DenseResult of_rows(Floats data, int columns) { return {data, 0, columns, 1, columns}; }

  MOEFUSE_INLINE bool transposed() const { return column_stride != 1; }

  bool takes_packs_of(int size) const {
    const int stride = transposed() ? column_stride : row_stride;
    return columns % size == 0 && stride % size == 0 && stride < kShiftableStride;
  }

  struct Cursor {
    int64_t index;
    int columns_left;
  };

  MOEFUSE_INLINE Cursor locate(Corner corner) const {
    return {corner.group * group_stride + int64_t{corner.row} * row_stride + int64_t{corner.column} * column_stride,
            columns - corner.column};
  }

  static MOEFUSE_INLINE bool exists(Cursor cursor, Visit visit) {
    return visit.owned & (visit.columns + visit.offset < cursor.columns_left);
  }

  // The visit's place in `array`, which is laid out like the result.
  template <class T>
  MOEFUSE_INLINE T* address(const void* array, Cursor cursor, Visit visit) const {
    return shifted(advance<T>(array, cursor.index),
                   visit.rows * row_stride + (visit.columns + visit.offset) * column_stride);
  }
};

}  // namespace moefuse
