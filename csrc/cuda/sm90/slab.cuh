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
  uint4 chunks[kSlab][kLineChunks];

  // The chunk in line `line + down`. Passing constants as `down` lets lines that lie 8 apart share their arithmetic.
  __device__ uint4& at(int line, int chunk, int down = 0) {
    const int near = line + down % 8;
    return (&chunks[near][chunk ^ (near & 7)])[(down - down % 8) * kLineChunks];
  }

  // The wgmma descriptor of this slab and any that follow it, at depth 16 * step.
  template <Major kMajor>
  __device__ uint64_t descriptor(int step) const {
    constexpr uint32_t kEightLines = 8 * sizeof(chunks[0]);
    constexpr uint32_t kStep = kMajor == Major::kDepth ? 32 : 2 * kEightLines;
    constexpr uint64_t kLeading = kMajor == Major::kDepth ? 1 : sizeof(Slab) >> 4;
    constexpr uint64_t kSwizzle128 = 1;
    constexpr uint64_t kHigh = kEightLines >> 4 | kSwizzle128 << 30;
    // In a cluster, the address also holds the CTA's rank, above these bits.
    const uint32_t start = (shared_address(this) & 0x3ffff) >> 4;
    return kHigh << 32 | uint32_t((start | kLeading << 16) + step * (kStep >> 4));
  }
};

// Starts a 16-byte copy to shared memory, of zeros unless `real`.
__device__ __forceinline__ void copy_chunk(uint4& to, const void* from, bool real) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(
                   shared_address(&to)),
               "l"(from), "r"(int{real})
               : "memory");
}

}  // namespace moefuse::cuda::sm90
