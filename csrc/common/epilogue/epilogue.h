// What every epilogue shares. An epilogue says what becomes of a product's values, per row and column; the kernels and
// the CPU operators decide which thread sees which values, and when.
//
// An epilogue is a plain struct of arguments that says whether it `takes_packs_of(V)` columns, and has a member
// template `Op<T>` for results of type T. `Op` has
//
//   template <int V, class Values> ... apply(Site site, Values values, const Inputs<Value, V>& inputs) const;
//
// which handles V neighbouring columns of one row. `values(i)` gives the V values from column i of the slice, rounded
// to `Op::Value`.
#pragma once

#include "common/product.h"

namespace moefuse {

struct Site {
  int group, row;
  int slice;   // the slice's first column, in computed order
  int offset;  // the caller's share of the slice: a multiple of V below kSlab
};

// The traits that an `Op` may override.
template <class T>
struct EpilogueOp {
  using Value = T;
  static constexpr int kSlabs = 1;       // slabs in a slice
  static constexpr bool kLight = false;  // no arithmetic, so that a whole slice is quickly done

  // With sources, `Op` has `source<V>(site, which)`, the address of a pack to fetch ahead or null, and
  // `row_scale(row)`.
  static constexpr int kSources = 0;

  // If set, `apply` returns a term, and `put_sum(site, sum)` receives the total over a row of a slice.
  static constexpr bool kSumsRows = false;
};

// What was fetched ahead for one call of `apply`.
template <class T, int V>
struct Inputs {
  Pack<T, V> source[2];
  Real<T> row_scale;
};

// One column at a time with nothing fetched ahead. Returns the column's term of the row sum.
template <class Op, class Values>
MOEFUSE_INLINE Real<typename Op::Value> apply_directly(const Op& op, Site site, Values values) {
  Inputs<typename Op::Value, 1> inputs{};
  if constexpr (Op::kSources > 0) {
    for (int which = 0; which < Op::kSources; ++which) {
      if (const auto* source = op.template source<1>(site, which)) inputs.source[which].item[0] = *source;
    }
    inputs.row_scale = op.row_scale(site.row);
  }
  if constexpr (Op::kSumsRows) {
    return op.apply(site, values, inputs);
  } else {
    op.apply(site, values, inputs);
    return 0;
  }
}

}  // namespace moefuse
