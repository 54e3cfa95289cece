// The plain epilogue: write the product.
#pragma once

#include "common/epilogue/epilogue.h"

namespace moefuse {

struct Store {
  Floats out;            // of the operands' type, or fp32
  int64_t group_stride;  // 0 where the groups share one matrix
  int row_stride, column_stride;
  int columns;

  // Writes a dense result, each matrix column by column if `transposed`.
  static Store dense(Floats out, const Product& product, bool transposed = false) {
    const int rows = product.rows, columns = product.columns.count;
    const int64_t group_stride = product.split == Split::kRows ? 0 : int64_t{rows} * columns;
    return {out, group_stride, transposed ? 1 : columns, transposed ? rows : 1, columns};
  }

  bool transposed() const { return column_stride != 1; }
  bool takes_packs_of(int size) const { return columns % size == 0 && (!transposed() || column_stride % size == 0); }

  template <class T>
  struct Op : EpilogueOp<T> {
    static constexpr bool kLight = true;
    const Store& args;

    MOEFUSE_INLINE explicit Op(const Store& store) : args(store) {}

    // For a transposed result, the V values run down a column instead.
    template <int V, class Values>
    MOEFUSE_INLINE void apply(Site site, Values values, const Inputs<T, V>&) const {
      const int column = site.slice + site.offset;
      if (column >= args.columns) return;
      T* matrix = static_cast<T*>(args.out.data) + site.group * args.group_stride;
      store(matrix + int64_t{column} * args.column_stride, int64_t{site.row} * args.row_stride, values(site.offset));
    }
  };
};

}  // namespace moefuse
