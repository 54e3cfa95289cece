// One thread turns a line of 64 codes into 16-bit weights, within the slab that the codes have landed in.
#pragma once

#include "common/formats/packed.h"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90 {

// Like __byte_perm, but with no instruction spent on clearing the selectors' top bits.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// The 16 weights that 4-bit codes stand for under one scale. Their low and their high bytes lie apart, so that one
// byte permutation looks up four codes among eight entries.
template <class T>
class NibbleTable {
 public:
  __device__ __forceinline__ void fill(const Codebook& book, float scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* value = book.value + 4 * i;
      const uint32_t first = narrow_pair<T>(value[0] * scale, value[1] * scale), second = narrow_pair<T>(value[2] * scale, value[3] * scale);
      low_[i] = permute(first, second, 0x6420), high_[i] = permute(first, second, 0x7531);
    }
  }

  __device__ __forceinline__ uint4 look_up(uint32_t codes) const {
    const uint32_t entries = codes & 0x77777777, halves = (codes >> 1 & 0x44444444) | 0x32103210;
    const uint2 first = four(entries, halves), second = four(entries >> 16, halves >> 16);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  __device__ __forceinline__ uint2 four(uint32_t entries, uint32_t halves) const {
    const auto bytes = [&](const uint32_t(&table)[4]) {
      return permute(permute(table[0], table[1], entries), permute(table[2], table[3], entries), halves);
    };
    const uint32_t low = bytes(low_), high = bytes(high_);
    return {permute(low, high, 0x5140), permute(low, high, 0x7362)};
  }

  uint32_t low_[4], high_[4];
};

// Two of a word's 8-bit codes, from byte 2 * `pair` on.
template <class T, Element kElement>
__device__ __forceinline__ uint32_t decode_bytes(uint32_t codes, int pair, float scale) {
  if constexpr (kElement == Element::kE4m3) {
    Pack<Float16, 2> halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves.word[0]) : "h"(uint16_t(codes >> 16 * pair)));
    return narrow_pair<T>(halves[0] * scale, halves[1] * scale);
  } else {  // In the last bits of 2^23, a byte adds to it exactly.
    const auto value = [&](int byte) { return bit_cast<float>(permute(codes, 0x4b000000, 0x7440 + byte)) - (0x1p23f + 128); };
    return narrow_pair<T>(value(2 * pair) * scale, value(2 * pair + 1) * scale);
  }
}

// The whole warp calls these. The line is four runs of 16 weights; `scale_of(run)` is asked where `starts_block(run)`.
template <class T, class Starts, class ScaleOf>
__device__ __forceinline__ void decode_nibbles(Slab& slab, unsigned line, const Codebook& book, Starts starts_block, ScaleOf scale_of) {
  const uint4* codes = reinterpret_cast<const uint4*>(codes_in(slab, 4)) + 2 * line;
  const uint4 chunks[] = {codes[line / 4 % 2], codes[line / 4 % 2 ^ 1]};  // TMA's swizzle for lines of 32 bytes
  __syncwarp();
  NibbleTable<T> table;
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    if (run == 0 || starts_block(run)) table.fill(book, scale_of(run));
    const uint4& chunk = chunks[run / 2];
    slab.at(line, 2 * run) = table.look_up(run % 2 ? chunk.z : chunk.x);
    slab.at(line, 2 * run + 1) = table.look_up(run % 2 ? chunk.w : chunk.y);
  }
}

template <class T, Element kElement, class Starts, class ScaleOf>
__device__ __forceinline__ void decode_bytes(Slab& slab, unsigned line, Starts starts_block, ScaleOf scale_of) {
  const uint4* codes = reinterpret_cast<const uint4*>(codes_in(slab, 8)) + 4 * line;
  uint4 chunks[4];
#pragma unroll
  for (int run = 0; run < 4; ++run) chunks[run] = codes[run ^ line / 2 % 4];  // and for lines of 64
  __syncwarp();
  float scale = 0;
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    if (run == 0 || starts_block(run)) scale = scale_of(run);
    const auto eight = [&](uint32_t first, uint32_t second) {
      return uint4{decode_bytes<T, kElement>(first, 0, scale), decode_bytes<T, kElement>(first, 1, scale),
                   decode_bytes<T, kElement>(second, 0, scale), decode_bytes<T, kElement>(second, 1, scale)};
    };
    slab.at(line, 2 * run) = eight(chunks[run].x, chunks[run].y);
    slab.at(line, 2 * run + 1) = eight(chunks[run].z, chunks[run].w);
  }
}

}  // namespace moefuse::cuda::sm90
