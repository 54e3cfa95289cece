// Adds a wgrad, rounded to the operands' type, onto a result of that type. That gives the bits of a separate addition,
// and unlike `Addmm` it leaves the tiles their full width.
#pragma once

#include "common/epilogue/dense.h"

namespace moefuse {

struct Accumulate {
  DenseResult out;

  bool takes_packs_of(int size) const { return out.takes_packs_of(size); }

  template <class T>
  struct Op : EpilogueOp<T, Accumulate> {
    using EpilogueOp<T, Accumulate>::EpilogueOp;
    using Cursor = DenseResult::Cursor;
    static constexpr int kVisits = 2, kSources = 1;

    MOEFUSE_INLINE Cursor locate(Corner corner) const { return this->args.out.locate(corner); }

    template <int V, class Copy>
    MOEFUSE_INLINE void fetch(std::nullptr_t, Cursor cursor, Visit visit, int, Copy copy) const {
      const DenseResult& out = this->args.out;
      copy(out.exists(cursor, visit), as_pack<V>(out.address<const T>(out.data.data, cursor, visit)));
    }

    template <int V, class Values>
    MOEFUSE_INLINE void apply(std::nullptr_t, Cursor cursor, Visit visit, Values values,
                              const Inputs<Op, V>& inputs) const {
      const DenseResult& out = this->args.out;
      const Pack<T, V> product = values(visit.offset);
      Real<T> sum[V];
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i) sum[i] = inputs.source[0][i] + product[i];
      store_if(out.exists(cursor, visit), out.address<T>(out.data.data, cursor, visit), Pack<T, V>::round(sum));
    }
  };
};

}  // namespace moefuse
