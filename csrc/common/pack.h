// Neighbouring elements that move as one access, and arrays whose type is known only at run time.
#pragma once

#include "common/numbers.h"

namespace moefuse {

template <class T, int V, bool kPaired = sizeof(T) == 2 && V % 2 == 0>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T item[V];

  MOEFUSE_INLINE Real<T> operator[](int i) const { return widen(item[i]); }

  template <class R>
  static MOEFUSE_INLINE Pack round(const R (&values)[V]) {
    Pack pack;
    MOEFUSE_UNROLL
    for (int i = 0; i < V; ++i) pack.item[i] = narrow<T>(values[i]);
    return pack;
  }
};

// Two 16-bit values in a word, the first in its low half.
template <class T>
MOEFUSE_INLINE uint32_t narrow_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

MOEFUSE_INLINE uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xffffu) | b << 16; }
MOEFUSE_INLINE uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000u); }

// 16-bit values stay in pairs, as the GPU's registers hold them.
template <class T, int V>
struct alignas(2 * V) Pack<T, V, true> {
  uint32_t word[V / 2];

  MOEFUSE_INLINE float operator[](int i) const {
    const uint32_t pair = word[i / 2];
    if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<float>(i % 2 ? pair & 0xffff0000u : pair << 16);
    return widen(T{static_cast<uint16_t>(i % 2 ? pair >> 16 : pair)});
  }

  static MOEFUSE_INLINE Pack round(const float (&values)[V]) {
    Pack pack;
    MOEFUSE_UNROLL
    for (int i = 0; i < V / 2; ++i) pack.word[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    return pack;
  }
};

template <int V, class T>
MOEFUSE_INLINE const Pack<T, V>* as_pack(const T* first) {
  return reinterpret_cast<const Pack<T, V>*>(first);
}

// `index` counts elements and is a multiple of V.
template <class T, int V>
MOEFUSE_INLINE Pack<T, V> load(const void* array, int64_t index) {
  return *reinterpret_cast<const Pack<T, V>*>(static_cast<const T*>(array) + index);
}

template <class T, int V>
MOEFUSE_INLINE void store(void* array, int64_t index, Pack<T, V> pack) {
  *reinterpret_cast<Pack<T, V>*>(static_cast<T*>(array) + index) = pack;
}

// A conditional store that is one predicated instruction, where an `if` would become a branch.
template <class T, int V>
MOEFUSE_INLINE void store_if(bool condition, T* address, Pack<T, V> pack) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(pack) == 16) {
    const auto words = bit_cast<uint4>(pack);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{condition}),
        "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
    return;
  } else if constexpr (sizeof(pack) == 8) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b64 [%1], %2; }" ::"r"(int{condition}),
                 "l"(address), "l"(bit_cast<uint64_t>(pack)));
    return;
  } else if constexpr (sizeof(pack) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{condition}),
                 "l"(address), "r"(bit_cast<uint32_t>(pack)));
    return;
  }
#endif
  if (condition) store(address, 0, pack);
}

// A `To` whose first bytes are those of `from`, and the reverse.
template <class To, class From>
MOEFUSE_INLINE To widen_bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(From));
  return to;
}

template <class To, class From>
MOEFUSE_INLINE To first_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// An array of any float type; null where an optional one is absent.
struct Floats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  MOEFUSE_INLINE explicit operator bool() const { return data != nullptr; }

  template <class R, int V>
  MOEFUSE_INLINE void read(int64_t index, R (&values)[V]) const {
    with_type(dtype, [&](auto type) {
      const auto pack = load<decltype(type), V>(data, index);
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i) values[i] = pack[i];
    });
  }

  template <class R, int V>
  MOEFUSE_INLINE void write(int64_t index, const R (&values)[V]) const {
    with_type(dtype, [&](auto type) { store(data, index, Pack<decltype(type), V>::round(values)); });
  }

  template <class R>
  MOEFUSE_INLINE R get(int64_t index) const {
    R value[1];
    read(index, value);
    return value[0];
  }

  template <class R>
  MOEFUSE_INLINE void set(int64_t index, R value) const {
    write<R, 1>(index, {value});
  }
};

// An array of int32 or int64.
struct Indices {
  const void* data = nullptr;
  bool wide = false;

  MOEFUSE_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Whether 0 <= index < size. Every index that comes from a tensor passes through here before it is used.
MOEFUSE_INLINE bool within(int index, int size) { return static_cast<uint32_t>(index) < static_cast<uint32_t>(size); }
MOEFUSE_INLINE bool within(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

}  // namespace moefuse
