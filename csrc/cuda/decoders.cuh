// Decoders turn eight codes into eight 16-bit weights, in registers, with the bits that `PackedMatrices` defines.
//
// Each has `set(book, zero, scale)`, for a new block, and a call operator that takes `kBits / 4` words of codes. One
// that `kIsMxfp4` lets its caller take that format's blocks and scales for granted.
#pragma once

#include "common/formats/packed.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {

// Like __byte_perm, but a selector's top bit fills the byte with the sign of the one that it names.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// For any 4-bit codes. The low and the high bytes of their 16 weights lie apart, so that one byte permutation looks up
// four codes among eight entries.
template <class T>
class TableDecoder {
 public:
  static constexpr int kBits = 4;
  static constexpr bool kIsMxfp4 = false;

  __device__ __forceinline__ void set(const Codebook& book, float zero, float scale) {
    const auto weight = [&](int code) { return (book.value[code] - zero) * scale; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = narrow_pair<T>(weight(4 * i), weight(4 * i + 1)),
                     second = narrow_pair<T>(weight(4 * i + 2), weight(4 * i + 3));
      low_[i] = permute(first, second, 0x6420), high_[i] = permute(first, second, 0x7531);
    }
  }

  __device__ __forceinline__ uint4 operator()(const uint32_t* codes) const {
    const uint32_t entries = *codes & 0x77777777, halves = ((*codes - entries) >> 1) + 0x32103210;
    const uint2 first = four(entries, halves), second = four(entries >> 16, halves >> 16);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  __device__ __forceinline__ uint2 four(uint32_t entries, uint32_t halves) const {
    const auto bytes = [&](const uint32_t (&table)[4]) {
      return permute(permute(table[0], table[1], entries), permute(table[2], table[3], entries), halves);
    };
    const uint32_t low = bytes(low_), high = bytes(high_);
    return {permute(low, high, 0x5140), permute(low, high, 0x7362)};
  }

  uint32_t low_[4], high_[4];
};

// MXFP4 to bfloat16, with half of the table's integer instructions. In a bfloat16's fields, a code's bits stand for its
// value over 2^126, subnormals included.
class Mxfp4Decoder {
 public:
  static constexpr int kBits = 4;
  static constexpr bool kIsMxfp4 = true;

  __device__ __forceinline__ void set(const Codebook&, float, float scale) {
    scales_ = permute(bit_cast<uint32_t>(scale), 0, 0x3232);
  }

  __device__ __forceinline__ uint4 operator()(const uint32_t* codes) const {
    return decode(*codes, [&](uint32_t fields) { return times(times(fields, 0x7e807e80), scales_); });
  }

 protected:
  template <class Scale>
  static __device__ __forceinline__ uint4 decode(uint32_t codes, Scale scale) {
    const uint32_t even = codes & 0x0f0f0f0f, odd = codes >> 4 & 0x0f0f0f0f;
    // The product holds two copies of each code: one for its sign, and one for the rest.
    const auto pair = [&](int byte) { return scale(permute(even, odd, 0x8480 + 0x0101 * byte) * 0x1040 & 0x81c081c0); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  static __device__ __forceinline__ uint32_t times(uint32_t pair, uint32_t factors) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000));
    return pair;
  }

  uint32_t scales_;
};

// The same with one product instead of two, for scales up to 2, which leave room for the 2^126.
class SmallMxfp4Decoder : public Mxfp4Decoder {
 public:
  static constexpr uint32_t kGreatestExponent = 128;

  __device__ __forceinline__ void set(uint32_t exponent) { scales_ = (exponent + 126) * 0x00800080; }

  __device__ __forceinline__ uint4 operator()(const uint32_t* codes) const {
    return decode(*codes, [&](uint32_t fields) { return times(fields, scales_); });
  }
};

template <class T, Element kElement>
class ByteDecoder {
 public:
  static constexpr int kBits = 8;
  static constexpr bool kIsMxfp4 = false;

  __device__ __forceinline__ void set(const Codebook&, float zero, float scale) { zero_ = zero, scale_ = scale; }

  __device__ __forceinline__ uint4 operator()(const uint32_t* codes) const {
    return {pair(codes[0], 0), pair(codes[0], 2), pair(codes[1], 0), pair(codes[1], 2)};
  }

 private:
  __device__ __forceinline__ uint32_t pair(uint32_t codes, int first) const {
#if __CUDA_ARCH__ >= 890
    if constexpr (kElement == Element::kE4m3) {
      Pack<Float16, 2> halves;
      uint16_t pairs[2];  // Unlike a shift, this split costs no instruction.
      asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(codes));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves.word[0]) : "h"(pairs[first / 2]));
      return narrow_pair<T>(halves[0] * scale_, halves[1] * scale_);
    }
#endif
    return narrow_pair<T>(value(codes, first) * scale_, value(codes, first + 1) * scale_);
  }

  __device__ __forceinline__ float value(uint32_t codes, int byte) const {
    if constexpr (kElement == Element::kE4m3) return decode_e4m3(codes >> 8 * byte);
    // In the last bits of 2^23, a byte adds to it exactly.
    return bit_cast<float>(permute(codes, 0x4b000000, 0x7440 + byte)) - (0x1p23f + zero_);
  }

  float zero_, scale_;
};

// Calls `body` with the decoder from `w` to T.
#pragma nv_exec_check_disable
template <class T, class Body>
__host__ __device__ __forceinline__ void with_decoder(const PackedMatrices& w, Body body) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (w.is_mxfp4) return body(Mxfp4Decoder{});
  }
  if (w.bits == 4) return body(TableDecoder<T>{});
  if (w.element == Element::kE4m3) return body(ByteDecoder<T, Element::kE4m3>{});
  body(ByteDecoder<T, Element::kInt8>{});
}

}  // namespace moefuse::cuda
