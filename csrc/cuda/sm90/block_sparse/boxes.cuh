// Operands that may be smaller than a slab, and the wgmma for blocks of 32.
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kNarrow = kSlab / 2;

// What one copy brings: swizzled lines of 64 values, like a slab's, or of 32.
template <int kValues>
struct alignas(1024) Box {
  uint16_t values[kValues];

  __device__ Slab& slab(int index = 0) { return reinterpret_cast<Slab*>(this)[index]; }
};

// As `Slab::descriptor`, for lines of kLine values. It is made once, and costs one addition wherever it is used.
template <Major kMajor, int kLine>
class Descriptor {
 public:
  __device__ explicit Descriptor(const void* box) : low_((shared_address(box) & 0x3ffff) >> 4 | kLeading << 16) {}

  __device__ Descriptor operator+(uint32_t bytes) const { return Descriptor(low_ + (bytes >> 4)); }

  // At depth 16 * step.
  __device__ uint64_t at(int step) const {
    constexpr uint32_t kEightLines = 8 * kLine * sizeof(uint16_t);
    constexpr uint32_t kStep = kMajor == Major::kDepth ? 32 : 2 * kEightLines;
    constexpr uint64_t kSwizzle = kSlab / kLine, kHigh = kEightLines >> 4 | kSwizzle << 30;
    return kHigh << 32 | (*this + step * kStep).low_;
  }

 private:
  static constexpr uint32_t kLeading = kMajor == Major::kDepth ? 1 : kSlab * kLine * sizeof(uint16_t) >> 4;

  __device__ explicit Descriptor(uint32_t low) : low_(low) {}

  uint32_t low_;
};

// 64 rows of 32 columns, laid out as in `Accumulator`.
struct NarrowSums {
  float value[kNarrow / 2];

  // Starts value (+)= a x b over a depth of 16.
  template <class T, Major kA, Major kB>
  __device__ __forceinline__ void multiply(uint64_t a, uint64_t b, bool adds) {
    constexpr auto kCuteA = kA == Major::kDepth ? gmma::Major::K : gmma::Major::MN;
    constexpr auto kCuteB = kB == Major::kDepth ? gmma::Major::K : gmma::Major::MN;
    issue<std::conditional_t<std::is_same_v<T, BFloat16>, gmma::MMA_64x32x16_F32BF16BF16_SS<kCuteA, kCuteB>,
                             gmma::MMA_64x32x16_F32F16F16_SS<kCuteA, kCuteB>>>(a, b, adds,
                                                                               std::make_index_sequence<kNarrow / 2>{});
  }

  __device__ __forceinline__ void wait() {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& each : value) cute::warpgroup_fence_operand(each);
  }

 private:
  template <class Instruction, size_t... kIndex>
  __device__ __forceinline__ void issue(uint64_t a, uint64_t b, bool adds, std::index_sequence<kIndex...>) {
    Instruction::fma(a, b, value[kIndex]..., gmma::ScaleOut{adds});
  }
};

}  // namespace moefuse::cuda::sm90::block_sparse
