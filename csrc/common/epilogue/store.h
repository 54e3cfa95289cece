// The plain epilogue: write the product in the operands' type, and perhaps weigh its rows on the way.
#pragma once

#include "common/epilogue/dense.h"

namespace moefuse {

struct Store {
  DenseResult out;
  const void* row_weights = nullptr;  // [rows] Real, for a product that is split by rows

  static Store dense(Floats out, const Problem& product, bool transposed = false) {
    return {DenseResult::of(product, out, transposed)};
  }

  bool takes_packs_of(int size) const { return out.takes_packs_of(size); }

  template <class T>
  struct Op : EpilogueOp<T, Store> {
    using EpilogueOp<T, Store>::EpilogueOp;
    using Cursor = DenseResult::Cursor;
    static constexpr int kVisits = 4;

    struct Row {
      Real<T> weight;
    };

    MOEFUSE_INLINE Cursor locate(Corner corner) const { return this->args.out.locate(corner); }

    MOEFUSE_INLINE Row describe(int, int row) const {
      return {this->args.row_weights ? load<Real<T>, 1>(this->args.row_weights, row)[0] : 1};
    }

    template <class Body>
    MOEFUSE_INLINE void choose(Body&& body) const {
      this->args.row_weights ? body(std::true_type{}) : body(std::false_type{});
    }

    template <bool kWeighs, int V, class Values>
    MOEFUSE_INLINE void apply(std::bool_constant<kWeighs>, Cursor cursor, Visit visit, Values values,
                              const Inputs<Op, V>& inputs) const {
      const DenseResult& out = this->args.out;
      Pack<T, V> pack = values(visit.offset);
      if constexpr (kWeighs) {
        Real<T> weighted[V];
        MOEFUSE_UNROLL
        for (int i = 0; i < V; ++i) weighted[i] = inputs.row.weight * pack[i];
        pack = Pack<T, V>::round(weighted);
      }
      store_if(out.exists(cursor, visit), out.address<T>(out.data.data, cursor, visit), pack);
    }
  };
};

}  // namespace moefuse
