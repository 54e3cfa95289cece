// The epilogue of G = dout x down, the gradient of act(h) before the routing weight. From G, h and that weight come:
//
//   dh                    for the gradients of x and gate_up
//   weight * act(h)       for the gradient of down
//   <G, act(h)> by slab   whose total is the routing weight's gradient, so the experts' outputs need not be kept
#pragma once

#include "common/epilogue/epilogue.h"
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

  bool takes_packs_of(int size) const { return hidden.units % size == 0; }

  template <class T>
  struct Op : EpilogueOp<T> {
    static constexpr int kSources = 2;
    static constexpr bool kSumsRows = true;
    const ActivateGrad& args;

    MOEFUSE_INLINE explicit Op(const ActivateGrad& grad) : args(grad) {}

    template <int V>
    MOEFUSE_INLINE const T* source(Site site, int which) const {
      const int unit = site.slice + site.offset;
      if (unit >= args.hidden.units || (which == 1 && !args.hidden.gated())) return nullptr;
      return static_cast<const T*>(args.h) + args.hidden.index<V>(site.row, unit, which);
    }

    MOEFUSE_INLINE Real<T> row_scale(int row) const { return static_cast<const Real<T>*>(args.row_weights)[row]; }

    template <int V, class Values>
    MOEFUSE_INLINE Real<T> apply(Site site, Values values, const Inputs<T, V>& inputs) const {
      const Hidden& hidden = args.hidden;
      const int unit = site.slice + site.offset;
      if (unit >= hidden.units) return 0;
      const Pack<T, V> grad = values(site.offset);
      Pack<T, V> gate = inputs.source[0], up = inputs.source[1], weighted_act;
      hidden.separate(gate, up);

      Real<T> sum = 0;
      hidden.activation<T>().choose([&](auto activation) {
        Real<T> act[V], d_gate[V], d_up[V];
        MOEFUSE_UNROLL
        for (int i = 0; i < V; ++i) {
          const Unit<Real<T>> point = activation(gate[i], up[i]);
          const Real<T> weighted_grad = inputs.row_scale * grad[i];
          sum += grad[i] * point.value;
          act[i] = inputs.row_scale * point.value;
          d_gate[i] = weighted_grad * point.by_gate;
          d_up[i] = weighted_grad * point.by_up;
        }
        weighted_act = Pack<T, V>::round(act);
        gate = Pack<T, V>::round(d_gate);
        up = Pack<T, V>::round(d_up);
      });

      if (args.weighted_act) store(args.weighted_act, int64_t{site.row} * hidden.units + unit, weighted_act);
      if (args.dh) {
        hidden.mingle(gate, up);
        store(args.dh, hidden.index<V>(site.row, unit, 0), gate);
        if (hidden.gated()) store(args.dh, hidden.index<V>(site.row, unit, 1), up);
      }
      return sum;
    }

    MOEFUSE_INLINE void put_sum(Site site, Real<T> sum) const {
      if (args.slab_sums)
        static_cast<Real<T>*>(args.slab_sums)[int64_t{site.slice / kSlab} * args.rows + site.row] = sum;
    }
  };
};

}  // namespace moefuse
