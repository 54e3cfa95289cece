// The up projection's epilogue: write h, if it is kept, and act(h).
//
// The activation sees h as rounded for storage, so backward differentiates at the very point that forward evaluated.
#pragma once

#include "common/epilogue/epilogue.h"
#include "common/epilogue/hidden.h"

namespace moefuse {

struct Activate {
  Hidden hidden;
  void* h;    // [rows, hidden.width()], or null
  void* act;  // [rows, hidden.units]

  bool takes_packs_of(int size) const { return hidden.units % size == 0; }

  template <class T>
  struct Op : EpilogueOp<T> {
    static constexpr int kSlabs = 2;
    const Activate& args;

    MOEFUSE_INLINE explicit Op(const Activate& activate) : args(activate) {}

    template <int V, class Values>
    MOEFUSE_INLINE void apply(Site site, Values values, const Inputs<T, V>&) const {
      const Hidden& hidden = args.hidden;
      // A slice holds one slab's worth of gated units, or two of ungated ones.
      const int first_unit = hidden.gated() ? site.slice / 2 : site.slice;
      const int span = hidden.gated() ? kSlab : 2 * kSlab;
      MOEFUSE_ROLLED
      for (int at = site.offset; at < span && first_unit + at < hidden.units; at += kSlab) {
        const int unit = first_unit + at;
        Pack<T, V> gate = values(hidden.interleaved ? 2 * at : at), up{};
        if (hidden.gated()) up = values(hidden.interleaved ? 2 * at + V : kSlab + at);
        if (args.h) {
          store(args.h, hidden.index<V>(site.row, unit, 0), gate);
          if (hidden.gated()) store(args.h, hidden.index<V>(site.row, unit, 1), up);
        }
        hidden.separate(gate, up);

        Pack<T, V> result;
        hidden.activation<T>().choose([&](auto activation) {
          Real<T> act[V];
          MOEFUSE_UNROLL
          for (int i = 0; i < V; ++i) act[i] = activation(gate[i], up[i]).value;
          result = Pack<T, V>::round(act);
        });
        store(args.act, int64_t{site.row} * hidden.units + unit, result);
      }
    }
  };
};

}  // namespace moefuse
