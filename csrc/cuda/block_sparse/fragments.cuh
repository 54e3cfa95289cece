// Operands of the tensor cores in all three types, from shared memory that lies either way.
#pragma once

#include "common/block_sparse.h"
#include "cuda/mma.cuh"

namespace moefuse::cuda::block_sparse {

// Elements in 16 bytes, and along the depth of one instruction.
template <class T>
constexpr int kPack = 16 / sizeof(T);
template <class T>
constexpr int kDepth = 2 * kPack<T>;

// Where a byte lies among lines of kLine bytes, so that ldmatrix meets no bank conflict. TMA's swizzles are the same.
template <int kLine>
__device__ __forceinline__ uint32_t swizzled(uint32_t line, uint32_t byte) {
  return line * kLine + (byte ^ line / (128 / kLine) % (kLine / 16) * 16);
}

// Joins a swizzled address and a swizzled offset, whose lines and bytes have no bit in common.
__device__ __forceinline__ uint32_t shifted(uint32_t address, uint32_t offset) {
  constexpr uint32_t kSwizzledBits = 0x70;
  return (address ^ (offset & kSwizzledBits)) + (offset & ~kSwizzledBits);
}

template <class Value>
__device__ __forceinline__ Value& in_shared(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// kCount matrices that have 8 outer places and 16 bytes of depth. `at(matrix, outer, depth)` is an element's offset.
template <class T, bool kDepthIsContiguous, int kCount>
struct Matrices {
  static constexpr bool kByWords = !kDepthIsContiguous && sizeof(T) == 4;  // ldmatrix cannot transpose those.

  template <class At>
  static __device__ __forceinline__ uint32_t lane_offset(At at) {
    const uint32_t lane = threadIdx.x % kWarp;
    if constexpr (kByWords) return at(0u, lane / 4, lane % 4);
    return kDepthIsContiguous ? at(lane / 8 % kCount, lane % 8, 0u) : at(lane / 8 % kCount, 0u, lane % 8);
  }

  // `address` includes the lane's offset.
  template <class At>
  static __device__ __forceinline__ void load(uint32_t (&words)[kCount], uint32_t address, At at) {
    if constexpr (kByWords) {
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) words[i] = in_shared<uint32_t>(shifted(address, at(i, 0u, 0u)));
    } else {
      load_matrices<!kDepthIsContiguous>(words, address);
    }
  }
};

// Registers that are ready to be multiplied.
template <class T, int kCount>
struct Fragment {
  uint32_t word[kCount];

  __device__ __forceinline__ void set(int i, uint32_t bits) { word[i] = bits; }
};

// A float is the sum of two tf32 numbers.
template <int kCount>
struct Fragment<float, kCount> {
  uint32_t word[kCount], rest[kCount];

  __device__ __forceinline__ void set(int i, uint32_t bits) {
    word[i] = (bits + 0x1000) & ~0x1fffu;  // If that turns a NaN into a number, the rest stays NaN.
    rest[i] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(word[i]));
  }
};

template <class T, int kCount>
__device__ __forceinline__ Fragment<T, kCount> fragment(const uint32_t (&words)[kCount]) {
  Fragment<T, kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.set(i, words[i]);
  return result;
}

// Adds `a` times the 8 columns number `octet` of `b`. With two words, `a` has half the usual depth.
template <class T, int kA, int kB>
__device__ __forceinline__ void accumulate(float (&sums)[4], const Fragment<T, kA>& a, const Fragment<T, kB>& b,
                                           int octet) {
  if constexpr (kA == 2) {
    multiply_add<T>(sums, a.word, b.word[octet]);
  } else if constexpr (sizeof(T) == 2) {
    multiply_add<T>(sums, a.word, b.word[2 * octet], b.word[2 * octet + 1]);
  } else {
    // The tensor cores round towards zero, which would bias a long sum. So they only get to make short ones.
    float part[4] = {};
    multiply_add<T>(part, a.rest, b.word[2 * octet], b.word[2 * octet + 1]);
    multiply_add<T>(part, a.word, b.rest[2 * octet], b.rest[2 * octet + 1]);
    multiply_add<T>(part, a.word, b.word[2 * octet], b.word[2 * octet + 1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
}

// The entries of some neighbouring lines, within bounds whatever the table says.
struct EntryRange {
  int begin, end;

  __device__ EntryRange(const SparseProduct& product, int line, int count) : begin(0), end(0) {
    const BlockLines& lines = product.lines();
    if (!within(line, lines.count)) return;
    begin = min(max(lines.starts[line], 0), product.plan.blocks);
    end = min(max(lines.starts[min(line + count, lines.count)], begin), product.plan.blocks);
  }
};

// The gate of an entry's block. An entry that points nowhere counts as closed.
__device__ __forceinline__ float gate_of(const SparseProduct& product, BlockLines::Entry entry) {
  if (!within(entry.position, product.lines().length) || !within(entry.block, product.plan.blocks)) return 0;
  return product.gate ? static_cast<const float*>(product.gate)[entry.block] : 1.f;
}

template <class Body>
void with_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls `body` with a value of the element type, the side of a piece, and whether `features` lie by samples. A piece is
// a block, or 32 × 32 of a larger one.
template <class Body>
void with_variant(DType dtype, int block_size, const Features& features, Body&& body) {
  with_cuda_type(dtype, [&](auto type) {
    with_flag(features.lies_by_samples(), [&](auto by_samples) {
      if (block_size == 8) return body(type, std::integral_constant<int, 8>{}, by_samples);
      if (block_size == 16) return body(type, std::integral_constant<int, 16>{}, by_samples);
      body(type, std::integral_constant<int, 32>{}, by_samples);
    });
  });
}

}  // namespace moefuse::cuda::block_sparse
