// A warpgroup's 64 rows of a tile, in registers.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

namespace gmma = cute::SM90::GMMA;

struct E4m3 {};

template <int kSlabs>
using Fp8Wgmma =
    std::tuple_element_t<kSlabs - 1,
                         std::tuple<gmma::MMA_64x64x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>,
                                    gmma::MMA_64x192x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>>>;

template <class T, int kSlabs, gmma::Major kA, gmma::Major kB>
using Wgmma = std::tuple_element_t<
    kSlabs - 1, std::conditional_t<
                    std::is_same_v<T, BFloat16>,
                    std::tuple<gmma::MMA_64x64x16_F32BF16BF16_SS<kA, kB>, gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>,
                               gmma::MMA_64x192x16_F32BF16BF16_SS<kA, kB>, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>>,
                    std::tuple<gmma::MMA_64x64x16_F32F16F16_SS<kA, kB>, gmma::MMA_64x128x16_F32F16F16_SS<kA, kB>,
                               gmma::MMA_64x192x16_F32F16F16_SS<kA, kB>, gmma::MMA_64x256x16_F32F16F16_SS<kA, kB>>>>;

// The tensor cores would stand still while `hand_over` waited for it.
template <class T>
__device__ __forceinline__ void prefetch_bias(const Problem& product, const Tile& tile) {
  if (!product.bias || !within(tile.group, product.groups)) return;
  const int column = min(product.columns.stored(tile.column0 + lane_index() * kChunk), product.columns.count - 1);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(product.bias) +
                                                int64_t{tile.group} * product.columns.count + column));
}

// A warp has 16 of the rows. Of each 8 columns, lane l has a pair of values, at column 2 * (l % 4), in rows l / 4 and
// l / 4 + 8: four registers in that order.
template <int kWidest>
struct Accumulator {
  static constexpr int kPerSlab = kSlab / 2;
  float value[kWidest * kPerSlab] = {};  // Left undefined, they make nvcc 12.8 and older serialise wgmma.

  // Starts value (+)= a x b over one block, for the first kSlabs slabs of b. An instruction takes up to kAtOnce.
  template <class T, Major kA, Major kB, int kSlabs, int kAtOnce = kSlabs>
  __device__ __forceinline__ void multiply(const Slab& a, const Slab& b, bool adds) {
    constexpr int kFirst = std::min(kSlabs, kAtOnce), kRest = kSlabs - kFirst;
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kBlockDepth / 16; ++step) {
      const uint64_t left = a.descriptor<kA>(step), right = b.descriptor<kB>(step);
      issue<T, kA, kB, 0>(left, right, adds || step > 0, std::make_index_sequence<kFirst * kPerSlab>{});
      if constexpr (kRest > 0)
        issue<T, kA, kB, kFirst>(left, right, adds || step > 0, std::make_index_sequence<kRest * kPerSlab>{});
    }
    cute::warpgroup_commit_batch();
  }

  // Waits for all blocks but the newest.
  __device__ __forceinline__ void wait_for_earlier() { cute::warpgroup_wait<1>(); }

  __device__ __forceinline__ void wait() {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& each : value) cute::warpgroup_fence_operand(each);
  }

  // Multiplies a slab's sums, which must be at rest, by a factor for each of this lane's two rows.
  __device__ __forceinline__ void scale(int slab, float upper, float lower) {
#pragma unroll
    for (int i = 0; i < kPerSlab; ++i)
      asm volatile("mul.f32 %0, %0, %1;" : "+f"(value[slab * kPerSlab + i]) : "f"(i / 2 % 2 ? lower : upper));
  }

  // Calls `take` with a function from i = 0, 1, ... to the tile's results in registers 2i and 2i + 1. Plain C++ must
  // not write the registers themselves: the compiler would make a second copy of them all.
  template <class T, class Take>
  __device__ __forceinline__ void hand_over(const Problem& product, const Tile& tile, Take take) const {
    const bool has_bias = product.bias && tile.group < product.groups;
    if (tile.blocks > 0 && !has_bias) return take([&](int i) { return float2{value[2 * i], value[2 * i + 1]}; });

    const T* bias[kWidest];
    int room[kWidest];
#pragma unroll
    for (int slab = 0; slab < kWidest; ++slab) {
      const int column = product.columns.stored(tile.column0 + slab * kSlab) + 2 * (lane_index() % 4);
      bias[slab] = static_cast<const T*>(product.bias) + int64_t{tile.group} * product.columns.count + column;
      room[slab] = has_bias ? product.columns.count - column : 0;
    }
    Pack<T, 2> pair;
    take([&](int i) {
      const int slab = 2 * i / kPerSlab, offset = 2 * i % kPerSlab / 4 * kChunk;
      if (i % 2 == 0) pair = offset < room[slab] ? load<T, 2>(bias[slab], offset) : Pack<T, 2>{};
      const float2 sums = tile.blocks > 0 ? float2{value[2 * i], value[2 * i + 1]} : float2{tile.fill, tile.fill};
      return float2{sums.x + pair[0], sums.y + pair[1]};
    });
  }

 private:
  // For the slabs from kSlab0 on. A descriptor counts in 16 bytes.
  template <class T, Major kA, Major kB, int kSlab0, size_t... kIndex>
  __device__ __forceinline__ void issue(uint64_t a, uint64_t b, bool adds, std::index_sequence<kIndex...>) {
    constexpr int kSlabs = sizeof...(kIndex) / kPerSlab;
    constexpr auto kCuteA = kA == Major::kDepth ? gmma::Major::K : gmma::Major::MN;
    constexpr auto kCuteB = kB == Major::kDepth ? gmma::Major::K : gmma::Major::MN;
    using Instruction = std::conditional_t<std::is_same_v<T, E4m3>, Fp8Wgmma<kSlabs>, Wgmma<T, kSlabs, kCuteA, kCuteB>>;
    Instruction::fma(a, b + kSlab0 * sizeof(Slab) / 16, value[kSlab0 * kPerSlab + kIndex]..., gmma::ScaleOut{adds});
  }
};

}  // namespace moefuse::cuda::sm90
