// The up projection's epilogue: write h, if it is kept, and act(h).
//
// The activation sees h as rounded for storage, so backward differentiates at the very point that forward evaluated.
#pragma once

#include "common/epilogue/hidden.h"

namespace moefuse {

struct Activate {
  Hidden hidden;
  void* h;    // [rows, hidden.width()], or null
  void* act;  // [rows, hidden.units]

  bool takes_packs_of(int size) const { return hidden.takes_packs_of(size); }

  template <class T>
  struct Op : EpilogueOp<T, Activate> {
    using EpilogueOp<T, Activate>::EpilogueOp;
    static constexpr int kSlabs = 2;  // one slab's worth of gated units, or two of ungated ones

    struct Cursor {
      T *h, *act;
      int units_left;
    };

    MOEFUSE_INLINE Cursor locate(Corner corner) const {
      const auto& [hidden, h, act] = this->args;
      const int unit = hidden.gated() ? corner.column / 2 : corner.column;
      return {advance<T>(h, hidden.index(corner.row, unit)), advance<T>(act, int64_t{corner.row} * hidden.units + unit),
              hidden.units - unit};
    }

    template <class Body>
    MOEFUSE_INLINE void choose(Body&& body) const {
      this->args.hidden.template choose<T>(body);
    }

    template <class Function, int V, class Values>
    MOEFUSE_INLINE void apply(Function activation, Cursor cursor, Visit visit, Values values,
                              const Inputs<Op, V>&) const {
      const Hidden& hidden = this->args.hidden;
      constexpr bool kGated = Function::kGated;
      const bool alternates = hidden.alternates(activation);
      MOEFUSE_UNROLL
      for (int slab = 0; slab < (kGated ? 1 : kSlabs); ++slab) {
        const int unit = (kGated ? unsigned(visit.columns) / 2 : visit.columns + slab * kSlab) + visit.offset;
        const bool writes = visit.owned & (unit < cursor.units_left), keeps = writes & (this->args.h != nullptr);
        const int h_row = visit.rows * hidden.width();

        Pack<T, V> gate = values(alternates ? 2 * visit.offset : visit.offset + slab * kSlab), up{};
        store_if(keeps, shifted(cursor.h, h_row + hidden.column<V>(alternates, unit, 0)), gate);
        if constexpr (kGated) {
          up = values(alternates ? 2 * visit.offset + V : visit.offset + kSlab);
          store_if(keeps, shifted(cursor.h, h_row + hidden.column<V>(alternates, unit, 1)), up);
        }
        separate(alternates, gate, up);

        Real<T> act[V];
        MOEFUSE_UNROLL
        for (int i = 0; i < V; ++i) act[i] = activation(gate[i], up[i]).value;
        store_if(writes, shifted(cursor.act, visit.rows * hidden.units + unit), Pack<T, V>::round(act));
      }
    }
  };
};

}  // namespace moefuse
