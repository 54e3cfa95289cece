// The epilogue of G = dout x down, the gradient of act(h) before the routing weight. From G, h and that weight come:
//
//   dh                    for the gradients of x and gate_up
//   weight * act(h)       for the gradient of down
//   <G, act(h)> by slab   whose total is the routing weight's gradient, so the experts' outputs need not be kept
#pragma once

#include "common/epilogue/hidden.h"

namespace moefuse {

struct ActivateGrad {
  Hidden hidden;
  int rows;
  const void* h;            // [rows, hidden.width()]
  const void* row_weights;  // [rows] Real
  // Each output may be null.
  void* dh;            // like h
  void* weighted_act;  // [rows, hidden.units]
  void* slab_sums;     // [ceil(hidden.units / kSlab), rows] Real

  bool takes_packs_of(int size) const { return hidden.takes_packs_of(size); }

  template <class T>
  struct Op : EpilogueOp<T, ActivateGrad> {
    using EpilogueOp<T, ActivateGrad>::EpilogueOp;
    static constexpr int kSources = 2;
    static constexpr bool kSumsRows = true;

    struct Cursor {
      const T* h;
      T* weighted_act;
      Real<T>* slab_sums;
      int units_left;
    };

    MOEFUSE_INLINE Cursor locate(Corner corner) const {
      const ActivateGrad& args = this->args;
      const auto [group, row, unit] = corner;
      return {advance<const T>(args.h, args.hidden.index(row, unit)),
              advance<T>(args.weighted_act, int64_t{row} * args.hidden.units + unit),
              advance<Real<T>>(args.slab_sums, int64_t{unit / kSlab} * args.rows + row), args.hidden.units - unit};
    }

    template <class Body>
    MOEFUSE_INLINE void choose(Body&& body) const {
      this->args.hidden.template choose<T>(body);
    }

    struct Row {
      Real<T> weight;
    };

    MOEFUSE_INLINE Row describe(int, int row) const { return {load<Real<T>, 1>(this->args.row_weights, row)[0]}; }

    template <int V, class Function, class Copy>
    MOEFUSE_INLINE void fetch(Function activation, Cursor cursor, Visit visit, int which, Copy copy) const {
      if (which == 1 && !Function::kGated) return;
      copy(visit.owned & (unit_of(visit) < cursor.units_left),
           as_pack<V>(shifted(cursor.h, input_shift<V>(this->args.hidden.alternates(activation), visit, which))));
    }

    template <class Function, int V, class Values>
    MOEFUSE_INLINE Real<T> apply(Function activation, Cursor cursor, Visit visit, Values values,
                                 const Inputs<Op, V>& inputs) const {
      const ActivateGrad& args = this->args;
      const bool alternates = args.hidden.alternates(activation);
      const Pack<T, V> grad = values(visit.offset);
      Pack<T, V> gate = inputs.source[0], up = inputs.source[1];
      separate(alternates, gate, up);

      Real<T> sum = 0, act[V], d_gate[V], d_up[V];
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i) {
        const Unit<Real<T>> unit = activation(gate[i], up[i]);
        const Real<T> weighted_grad = inputs.row.weight * grad[i];
        sum += grad[i] * unit.value;
        act[i] = inputs.row.weight * unit.value;
        d_gate[i] = weighted_grad * unit.by_gate;
        d_up[i] = weighted_grad * unit.by_up;
      }
      gate = Pack<T, V>::round(d_gate);
      up = Pack<T, V>::round(d_up);
      mingle(alternates, gate, up);

      const bool exists = visit.owned & (unit_of(visit) < cursor.units_left), writes_dh = exists & (args.dh != nullptr);
      store_if(exists & (args.weighted_act != nullptr),
               shifted(cursor.weighted_act, visit.rows * args.hidden.units + unit_of(visit)), Pack<T, V>::round(act));
      store_if(writes_dh, in_dh<V>(alternates, cursor, visit, 0), gate);
      if constexpr (Function::kGated) store_if(writes_dh, in_dh<V>(alternates, cursor, visit, 1), up);
      return exists ? sum : 0;
    }

    MOEFUSE_INLINE void put_sum(Cursor cursor, Visit visit, Real<T> sum) const {
      Real<T>* address =
          shifted(advance<Real<T>>(cursor.slab_sums, int64_t{visit.columns / kSlab} * this->args.rows), visit.rows);
      store_if(visit.owned & (this->args.slab_sums != nullptr), address, Pack<Real<T>, 1>{sum});
    }

   private:
    static MOEFUSE_INLINE int unit_of(Visit visit) { return visit.columns + visit.offset; }

    // By way of h, which spares two registers.
    template <int V>
    MOEFUSE_INLINE T* in_dh(bool alternates, Cursor cursor, Visit visit, int which) const {
      const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
      const T* in_h = shifted(cursor.h, input_shift<V>(alternates, visit, which));
      return reinterpret_cast<T*>(advance<char>(in_h, address(this->args.dh) - address(this->args.h)));
    }

    template <int V>
    MOEFUSE_INLINE int input_shift(bool alternates, Visit visit, int which) const {
      return visit.rows * this->args.hidden.width() +
             this->args.hidden.template column<V>(alternates, unit_of(visit), which);
    }
  };
};

}  // namespace moefuse
