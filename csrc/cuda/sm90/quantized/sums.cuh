// The sums of one wgmma instruction whose register operand is the weights, and whose N axis is the tile's rows.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "cuda/sm90/quantized/pipeline.cuh"

namespace moefuse::cuda::sm90::quantized {

namespace gmma = cute::SM90::GMMA;

template <class T, int kRows>
struct Wgmma;

#define MOEFUSE_WGMMA(rows)                                                                                  \
  template <>                                                                                                \
  struct Wgmma<int8_t, rows> : gmma::MMA_64x##rows##x32_S32S8S8_RS_TN {};                                    \
  template <>                                                                                                \
  struct Wgmma<BFloat16, rows> : gmma::MMA_64x##rows##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {}; \
  template <>                                                                                                \
  struct Wgmma<Float16, rows> : gmma::MMA_64x##rows##x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K> {}

MOEFUSE_WGMMA(16);
MOEFUSE_WGMMA(32);
MOEFUSE_WGMMA(48);
MOEFUSE_WGMMA(64);
MOEFUSE_WGMMA(128);

#undef MOEFUSE_WGMMA

// Of each 8 rows of the tile, lane 4g + t has rows 2t and 2t + 1, for the instruction's row g and then for g + 8: four
// registers in that order.
template <class T, int kRows>
struct Sums {
  std::conditional_t<std::is_same_v<T, int8_t>, uint32_t, float> value[kRows / 2];

  __device__ __forceinline__ void multiply(const uint32_t (&weights)[4], const uint8_t* stage, int step, bool adds) {
    const uint64_t rows = reinterpret_cast<const Slab*>(stage)->descriptor<Major::kDepth>(step);
    issue(weights, rows, adds, std::make_index_sequence<kRows / 2>{});
  }

  // Keeps reads of the registers after the wait that precedes this.
  __device__ __forceinline__ void settle() {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) cute::warpgroup_fence_operand(value[i]);
  }

 private:
  template <size_t... kIndex>
  __device__ __forceinline__ void issue(const uint32_t (&a)[4], uint64_t b, bool adds, std::index_sequence<kIndex...>) {
    Wgmma<T, kRows>::fma(a[0], a[1], a[2], a[3], b, value[kIndex]..., gmma::ScaleOut{adds});
  }
};

}  // namespace moefuse::cuda::sm90::quantized
