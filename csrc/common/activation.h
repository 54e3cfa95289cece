// The activations and their derivatives, for one hidden unit.
#pragma once

#include <cmath>

#include "common/numbers.h"

namespace moefuse {

// The function applied to a gate, or to the only input of an ungated unit.
enum class Curve : int { kSwish, kGelu, kGeluTanh, kRelu, kReluSquared };

template <class R>
struct Point {
  R value, slope;
};

template <class R>
MOEFUSE_INLINE R sigmoid(R x) {
#ifdef __CUDA_ARCH__
  // Both instructions are within two units in the last place of a float, and cost a tenth of expf and a division.
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
#else
  return 1 / (1 + std::exp(-x));
#endif
}

// Callers that need only the value leave the slope to the optimiser.
template <Curve kCurve, class R>
MOEFUSE_INLINE Point<R> evaluate(R x, R alpha) {
  if constexpr (kCurve == Curve::kSwish) {
    const R s = sigmoid(alpha * x), value = x * s;
    return {value, s + alpha * (value - value * s)};
  } else if constexpr (kCurve == Curve::kGelu) {
    const R cumulative = R(0.5) + R(0.5) * std::erf(x * R(0.7071067811865476));
    return {x * cumulative, cumulative + x * R(0.3989422804014327) * std::exp(R(-0.5) * x * x)};
  } else if constexpr (kCurve == Curve::kGeluTanh) {  // (1 + tanh z) / 2 = sigmoid(2z)
    constexpr R kLinear = 1.5957691216057308, kCubic = kLinear * R(0.044715);
    const R s = sigmoid(x * (kLinear + kCubic * x * x)), value = x * s;
    return {value, s + (kLinear + 3 * kCubic * x * x) * (value - value * s)};
  } else {
    const R positive = x <= 0 ? 0 : x;  // NaN stays NaN
    if constexpr (kCurve == Curve::kRelu) return {positive, R(x <= 0 ? 0 : 1)};
    return {positive * positive, 2 * positive};
  }
}

// A unit's output, and its derivatives by the two inputs.
template <class R>
struct Unit {
  R value, by_gate, by_up;
};

// By far the commonest activation, spared the options of the general form below.
template <bool kInterleaved>
struct PlainSwiglu {
  static constexpr bool kGated = true;

  template <class R>
  MOEFUSE_INLINE Unit<R> operator()(R gate, R up) const {
    const Point<R> point = evaluate<Curve::kSwish>(gate, R(1));
    return {point.value * up, point.slope * up, point.value};
  }
};

// curve(min(gate, limit)) * (clamp(up, -limit, limit) + shift), or curve(gate) alone when ungated.
template <class R>
struct Activation {
  Curve curve;
  bool gated;
  R alpha, shift, limit;

  bool is_plain_swiglu() const {
    return gated && curve == Curve::kSwish && alpha == 1 && shift == 0 && std::isinf(limit);
  }

  template <class Other>
  Activation<Other> as() const {
    return {curve, gated, Other(alpha), Other(shift), Other(limit)};
  }

  // Calls `body` with this activation as a function of (gate, up), so that the choice is made once for many units.
  template <class Body>
  MOEFUSE_INLINE void choose(Body&& body) const {
    if (gated) {
      switch (curve) {
        case Curve::kSwish: return body(Gated<Curve::kSwish>{*this});
        case Curve::kGelu: return body(Gated<Curve::kGelu>{*this});
        case Curve::kGeluTanh: return body(Gated<Curve::kGeluTanh>{*this});
        default: return body(Gated<Curve::kRelu>{*this});
      }
    }
    switch (curve) {
      case Curve::kSwish: return body(Ungated<Curve::kSwish>{});
      case Curve::kGelu: return body(Ungated<Curve::kGelu>{});
      case Curve::kGeluTanh: return body(Ungated<Curve::kGeluTanh>{});
      case Curve::kRelu: return body(Ungated<Curve::kRelu>{});
      default: return body(Ungated<Curve::kReluSquared>{});
    }
  }

 private:
  template <Curve kCurve>
  struct Gated {
    static constexpr bool kGated = true;
    const Activation& options;

    MOEFUSE_INLINE Unit<R> operator()(R gate, R up) const {
      const R limit = options.limit;
      const bool gate_clamped = gate > limit, up_clamped = std::fabs(up) > limit;
      const Point<R> point = evaluate<kCurve>(gate_clamped ? limit : gate, options.alpha);
      const R factor = (up_clamped ? std::copysign(limit, up) : up) + options.shift;
      return {point.value * factor, gate_clamped ? 0 : point.slope * factor, up_clamped ? 0 : point.value};
    }
  };

  template <Curve kCurve>
  struct Ungated {
    static constexpr bool kGated = false;

    MOEFUSE_INLINE Unit<R> operator()(R input, R) const {
      const Point<R> point = evaluate<kCurve>(input, R(1));
      return {point.value, point.slope, 0};
    }
  };
};

}  // namespace moefuse
