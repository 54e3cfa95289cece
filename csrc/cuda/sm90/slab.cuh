// A 64 x 64 block of 16-bit values in shared memory, in the 128-byte swizzle that TMA writes and wgmma reads.
#pragma once

#include "common/product.h"
#include "cuda/sm90/barrier.cuh"

namespace moefuse::cuda::sm90 {

// Which axis of an operand is contiguous. A slab's lines run along it.
enum class Major { kDepth, kOuter };

constexpr int kChunk = 8;                    // values in a 16-byte access
constexpr int kLineChunks = kSlab / kChunk;  // so that 8 lanes cover a line
constexpr int kLinesAtOnce = kWarp / kLineChunks;

struct alignas(1024) Slab {
  uint4 chunks[kSlab * kLineChunks];

  static __device__ unsigned index(unsigned line, unsigned chunk) { return line * kLineChunks + (chunk ^ line % 8); }

  __device__ uint4& at(int line, int chunk) { return chunks[index(line, chunk)]; }

  // The wgmma descriptor of this slab and any that follow it, at depth 16 * step.
  template <Major kMajor>
  __device__ uint64_t descriptor(int step) const {
    constexpr uint32_t kEightLines = 8 * kLineChunks * sizeof(uint4);
    constexpr uint32_t kStep = kMajor == Major::kDepth ? 32 : 2 * kEightLines;
    constexpr uint64_t kLeading = kMajor == Major::kDepth ? 1 : sizeof(Slab) >> 4;
    constexpr uint64_t kSwizzle128 = 1;
    constexpr uint64_t kHigh = kEightLines >> 4 | kSwizzle128 << 30;
    // In a cluster, the address also holds the CTA's rank, above these bits.
    const uint32_t start = (shared_address(this) & 0x3ffff) >> 4;
    return kHigh << 32 | uint32_t((start | kLeading << 16) + step * (kStep >> 4));
  }
};

// A warp writes four 8 x 8 matrices, each from one register. Lane l names the place of line l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(uint4& line, const uint32_t* words) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(&line)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(&line)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

}  // namespace moefuse::cuda::sm90
