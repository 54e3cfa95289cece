// Element types and their conversions, the same on host and device.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define MOEFUSE_INLINE __host__ __device__ __forceinline__
#else
#define MOEFUSE_INLINE inline
#endif

#ifdef __CUDA_ARCH__
#define MOEFUSE_UNROLL _Pragma("unroll")
#define MOEFUSE_ROLLED _Pragma("unroll 1")
#else
#define MOEFUSE_UNROLL
#define MOEFUSE_ROLLED
#endif

namespace moefuse {

enum class DType : int { kBFloat16, kFloat16, kFloat32, kFloat64 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type in which values stored as T are computed and summed.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

MOEFUSE_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

template <class Int>
MOEFUSE_INLINE constexpr Int ceil_div(Int value, int divisor) {
  return value / divisor + (value % divisor > 0);
}

template <class Int>
MOEFUSE_INLINE constexpr Int round_up(Int value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class To, class From>
MOEFUSE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

MOEFUSE_INLINE float widen(float value) { return value; }
MOEFUSE_INLINE double widen(double value) { return value; }
MOEFUSE_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
MOEFUSE_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  // In a float's fields, the bits stand for the value over 2^112, subnormals included.
  const uint32_t sign = (value.bits & 0x8000u) << 16, fields = (value.bits & 0x7fffu) << 13;
  if (fields >= 0x7c00u << 13) return bit_cast<float>(sign | 0x7f800000u | fields);
  return bit_cast<float>(sign | fields) * 0x1p112f;
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
MOEFUSE_INLINE T narrow(Real<T> value) {
  return value;
}

template <>
MOEFUSE_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>(value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
MOEFUSE_INLINE Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000u, bits = bit_cast<uint32_t>(value) & 0x7fffffffu;
  const float magnitude = bit_cast<float>(bits);
  uint32_t fields;
  if (!(magnitude < 65520.f)) {
    fields = value != value ? 0x7e00u : 0x7c00u;
  } else if (magnitude < 0x1p-14f) {  // A float near 0.5 has the spacing of a subnormal half: the adder rounds.
    fields = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  } else {
    fields = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>(sign | fields)};
#endif
}

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
MOEFUSE_INLINE auto with_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kBFloat16: return body(BFloat16{});
    case DType::kFloat16: return body(Float16{});
    case DType::kFloat32: return body(float{});
    default: return body(double{});
  }
}

// The same, for a type that is known to be no wider than R.
template <class R, class Body>
MOEFUSE_INLINE void with_type_within(DType dtype, Body&& body) {
  if (dtype >= DType::kFloat32) return dtype == DType::kFloat32 ? body(float{}) : body(R{});
  dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

}  // namespace moefuse
