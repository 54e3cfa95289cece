// The hidden units: their activation, and where their inputs lie in a row of the pre-activation h.
#pragma once

#include "common/activation.h"
#include "common/epilogue/epilogue.h"

// Defined by moefuse.jit for a library whose only activation is a user's own.
#ifdef MOEFUSE_ACTIVATION
#include "common/custom_activation.h"
#endif

namespace moefuse {

struct Hidden {
  Activation<double> exact;
  Activation<float> single;  // the same numbers, so that kernels convert nothing
  int units;
  int columns;       // of h
  bool interleaved;  // gates at even columns and up values at odd ones; otherwise in halves
  bool plain;        // plain SwiGLU

  static Hidden of(const Activation<double>& activation, int units, bool interleaved) {
    const bool gated = activation.gated;
    return {activation,           activation.as<float>(),      units, gated ? 2 * units : units,
            gated && interleaved, activation.is_plain_swiglu()};
  }

  MOEFUSE_INLINE bool gated() const { return single.gated; }
  MOEFUSE_INLINE int width() const { return columns; }
  bool takes_packs_of(int size) const { return units % size == 0; }

  // Calls `body` with the activation as a function of (gate, up).
  template <class T, class Body>
  MOEFUSE_INLINE void choose(Body&& body) const {
#ifdef MOEFUSE_ACTIVATION
    body(custom_activation<Real<T>>(exact, single));
#else
    if (plain) {
      interleaved ? body(PlainSwiglu<true>{}) : body(PlainSwiglu<false>{});
    } else if constexpr (std::is_same_v<T, double>) {
      exact.choose(body);
    } else {
      single.choose(body);
    }
#endif
  }

  // The layout, as a constant where the choice of activation settles it.
  template <class Function>
  MOEFUSE_INLINE bool alternates(Function) const {
    return Function::kGated && interleaved;
  }
  template <bool kInterleaved>
  MOEFUSE_INLINE bool alternates(PlainSwiglu<kInterleaved>) const {
    return kInterleaved;
  }

  // Of the unit's first input in h.
  MOEFUSE_INLINE int64_t index(int row, int unit) const {
    return int64_t{row} * columns + column<1>(interleaved, unit, 0);
  }

  // V units from `unit` on have their inputs in two packs, or one if ungated. This is where each starts in its row.
  template <int V>
  MOEFUSE_INLINE int column(bool alternates, int unit, int which) const {
    return alternates ? 2 * unit + which * V : unit + which * units;
  }
};

// From two packs as stored to gates and up values, if they alternate.
template <class T, int V>
MOEFUSE_INLINE void separate(bool alternates, Pack<T, V>& first, Pack<T, V>& second) {
  if constexpr (V > 1 && sizeof(T) > 2) {
    const Pack<T, V> stored[2] = {first, second};
    MOEFUSE_UNROLL
    for (int i = 0; i < V; ++i) {
      const T* pair = &stored[2 * i / V].item[2 * i % V];
      first.item[i] = alternates ? pair[0] : first.item[i];
      second.item[i] = alternates ? pair[1] : second.item[i];
    }
  } else if constexpr (V > 1) {
    const Pack<T, V> stored[2] = {first, second};
    MOEFUSE_UNROLL
    for (int i = 0; i < V / 2; ++i) {
      const uint32_t* pairs = &stored[2 * i / (V / 2)].word[2 * i % (V / 2)];
      first.word[i] = alternates ? low_halves(pairs[0], pairs[1]) : first.word[i];
      second.word[i] = alternates ? high_halves(pairs[0], pairs[1]) : second.word[i];
    }
  }
}

// The reverse of `separate`.
template <class T, int V>
MOEFUSE_INLINE void mingle(bool alternates, Pack<T, V>& first, Pack<T, V>& second) {
  Pack<T, V> stored[2] = {first, second};
  if constexpr (V > 1 && sizeof(T) > 2) {
    MOEFUSE_UNROLL
    for (int i = 0; i < V; ++i) {
      T* pair = &stored[2 * i / V].item[2 * i % V];
      pair[0] = alternates ? first.item[i] : pair[0];
      pair[1] = alternates ? second.item[i] : pair[1];
    }
  } else if constexpr (V > 1) {
    MOEFUSE_UNROLL
    for (int i = 0; i < V / 2; ++i) {
      uint32_t* pairs = &stored[2 * i / (V / 2)].word[2 * i % (V / 2)];
      pairs[0] = alternates ? low_halves(first.word[i], second.word[i]) : pairs[0];
      pairs[1] = alternates ? high_halves(first.word[i], second.word[i]) : pairs[1];
    }
  }
  first = stored[0];
  second = stored[1];
}

}  // namespace moefuse
