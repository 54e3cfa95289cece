// Where a hidden unit's inputs lie in a row of the pre-activation h.
#pragma once

#include "common/activation.h"
#include "common/pack.h"

namespace moefuse {

struct Hidden {
  Activation<double> exact;
  Activation<float> single;  // the same numbers, so that kernels convert nothing
  int units;
  bool interleaved;  // gates at even columns and up values at odd ones; otherwise in halves

  MOEFUSE_INLINE bool gated() const { return single.gated; }
  MOEFUSE_INLINE int width() const { return gated() ? 2 * units : units; }

  template <class T>
  MOEFUSE_INLINE const Activation<Real<T>>& activation() const {
    if constexpr (std::is_same_v<T, double>) {
      return exact;
    } else {
      return single;
    }
  }

  // V units from `unit` on have their inputs in two packs, or one if ungated. This is where each starts in h.
  template <int V>
  MOEFUSE_INLINE int64_t index(int row, int unit, int which) const {
    return int64_t{row} * width() + (interleaved ? 2 * unit + which * V : unit + which * units);
  }

  // From the two packs as stored to gates and up values.
  template <class T, int V>
  MOEFUSE_INLINE void separate(Pack<T, V>& first, Pack<T, V>& second) const {
    if constexpr (V > 1) {
      if (!interleaved) return;
      const Pack<T, V> stored[2] = {first, second};
      MOEFUSE_UNROLL
      for (int i = 0; i < V / 2; ++i) {
        const uint32_t* pairs = &stored[2 * i / (V / 2)].word[2 * i % (V / 2)];
        first.word[i] = low_halves(pairs[0], pairs[1]);
        second.word[i] = high_halves(pairs[0], pairs[1]);
      }
    }
  }

  // The reverse of `separate`.
  template <class T, int V>
  MOEFUSE_INLINE void mingle(Pack<T, V>& first, Pack<T, V>& second) const {
    if constexpr (V > 1) {
      if (!interleaved) return;
      Pack<T, V> stored[2];
      MOEFUSE_UNROLL
      for (int i = 0; i < V / 2; ++i) {
        uint32_t* pairs = &stored[2 * i / (V / 2)].word[2 * i % (V / 2)];
        pairs[0] = low_halves(first.word[i], second.word[i]);
        pairs[1] = high_halves(first.word[i], second.word[i]);
      }
      first = stored[0];
      second = stored[1];
    }
  }

 private:
  static MOEFUSE_INLINE uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xffffu) | b << 16; }
  static MOEFUSE_INLINE uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000u); }
};

}  // namespace moefuse
