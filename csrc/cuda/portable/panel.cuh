// One operand's part of a stage in shared memory: how it lies there, and how the tensor cores get it.
#pragma once

#include "cuda/mma.cuh"
#include "cuda/portable/launch.h"

namespace moefuse::cuda::portable {

constexpr int kStepBytes = 32;  // of one instruction's depth
constexpr int kFragment = 16;   // lines of the outer axis that one ldmatrix reads

// A kernel has many loops. Without this, the compiler works out the addresses of them all at the start, and keeps them.
__device__ __forceinline__ unsigned this_thread() { return settled(threadIdx.x) % kThreads; }

// Lines as they are in global memory, their chunks permuted so that any 8 neighbouring lines differ in their banks.
template <int kLineCount, int kLength, int kElementBits>
struct Panel {
  static constexpr int kLines = kLineCount, kLineElements = kLength, kBits = kElementBits;
  static constexpr int kLineBytes = kLength * kBits / 8, kBytes = kLines * kLineBytes;
  static constexpr int kLineChunks = kLineBytes / kChunkBytes, kChunkElements = kChunkBytes * 8 / kBits;
  static constexpr int kLinesAtOnce = kThreads / kLineChunks, kCopies = ceil_div(kLines, kLinesAtOnce);

  static __device__ uint32_t offset(unsigned line, unsigned byte) {
    // These lines are read four at a time, eight words of each.
    if constexpr (kLinesAtOnce < 8) return line * kLineBytes + (byte ^ line % 4 * 2 * kChunkBytes);
    constexpr int kBankBytes = 128, kWidth = std::min(kLineBytes, kBankBytes);
    return line * kLineBytes + (byte ^ line * kWidth / kBankBytes * kChunkBytes % kWidth);
  }

  // The offset so many lines and bytes further: a multiple of 8, or of `kLinesAtOnce`, and a number that shares no
  // bit with the first byte.
  static __device__ uint32_t moved(uint32_t offset, int lines, int bytes) {
    return (offset ^ (bytes & -kChunkBytes)) + bytes % kChunkBytes + lines * kLineBytes;
  }
};

// Reads 16 rows or columns by one step of depth: as one instruction's first operand, or as the second of two.
template <class P, bool kAlongDepth, bool kSecond>
class FragmentReader {
 public:
  // The warp's fragments start at `outer`, a multiple of their extent.
  __device__ explicit FragmentReader(int outer) {
    const unsigned lane = this_thread() % kWarp, odd = lane / 8 % 2, high = lane / 16;
    const unsigned further = kSecond ? high : odd, deeper = kSecond ? odd : high;
    offset_ = kReadsWords   ? P::offset(lane % 4, 4 * (outer + lane / 4))
              : kAlongDepth ? P::offset(outer + 8 * further + lane % 8, kChunkBytes * deeper)
                            : P::offset(8 * deeper + lane % 8, 2 * outer + kChunkBytes * further);
  }

  __device__ __forceinline__ void read(uint32_t (&words)[4], uint32_t panel, int fragment, int step) const {
    if constexpr (kReadsWords) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int further = kSecond ? i / 2 : i % 2, deeper = kSecond ? i % 2 : i / 2;
        const uint32_t place = P::moved(offset_, 8 * step + 4 * deeper, 4 * (kFragment * fragment + 8 * further));
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[i]) : "r"(panel + place) : "memory");
      }
    } else {
      const int down = kAlongDepth ? fragment : step, along = kAlongDepth ? step : fragment;
      load_matrices<!kAlongDepth>(words, panel + P::moved(offset_, down * kFragment, along * kStepBytes));
    }
  }

 private:
  static constexpr bool kReadsWords = P::kBits == 32 && !kAlongDepth;  // ldmatrix transposes only 16-bit values

  uint32_t offset_;
};

}  // namespace moefuse::cuda::portable
