// A user's own activation. MOEFUSE_ACTIVATION names the header that moefuse.jit has written around the user's lines.
#pragma once

#include "common/activation.h"

// Defines, in moefuse::custom, `kName`, `kGated` and `Unit<R> evaluate(R gate, R up, R alpha)`.
#include MOEFUSE_ACTIVATION

namespace moefuse {

template <class R>
struct CustomActivation {
  static constexpr bool kGated = custom::kGated;
  const Activation<R>& options;

  MOEFUSE_INLINE Unit<R> operator()(R gate, R up) const {
    if constexpr (kGated) {
      const R limit = options.limit;
      const bool gate_clamped = gate > limit, up_clamped = std::fabs(up) > limit;
      const Unit<R> unit =
          custom::evaluate(gate_clamped ? limit : gate, up_clamped ? std::copysign(limit, up) : up, options.alpha);
      return {unit.value, gate_clamped ? 0 : unit.by_gate, up_clamped ? 0 : unit.by_up};
    } else {
      return custom::evaluate(gate, R(0), options.alpha);
    }
  }
};

template <class R>
MOEFUSE_INLINE CustomActivation<R> custom_activation(const Activation<double>& exact, const Activation<float>& single) {
  if constexpr (std::is_same_v<R, double>) {
    return {exact};
  } else {
    return {single};
  }
}

}  // namespace moefuse
