// The plain epilogue: write the product, in the operands' type.
#pragma once

#include "common/epilogue/dense.h"

namespace moefuse {

struct Store {
  DenseResult out;

  static Store dense(Floats out, const Product& product, bool transposed = false) {
    return {DenseResult::of(product, out, transposed)};
  }

  bool takes_packs_of(int size) const { return out.takes_packs_of(size); }

  template <class T>
  struct Op : EpilogueOp<T, Store> {
    using EpilogueOp<T, Store>::EpilogueOp;
    using Cursor = DenseResult::Cursor;
    static constexpr int kVisits = 4;

    MOEFUSE_INLINE Cursor locate(Corner corner) const { return this->args.out.locate(corner); }

    template <int V, class Values>
    MOEFUSE_INLINE void apply(std::nullptr_t, Cursor cursor, Visit visit, Values values, const Inputs<Op, V>&) const {
      const DenseResult& out = this->args.out;
      store_if(out.exists(cursor, visit), out.address<T>(out.data.data, cursor, visit), values(visit.offset));
    }
  };
};

}  // namespace moefuse
