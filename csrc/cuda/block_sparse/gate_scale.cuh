// Kernels that round gate · w to fp16 would lose it to that type's narrow range. They multiply it by a power of two
// first, and divide their sums by the same.
#pragma once

#include "common/block_sparse.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda::block_sparse {

struct GateScale {
  static constexpr int kPeaks = 4 * kWarp;

  // The bits of the largest finite |gate · w| in each of kPeaks parts of w. Null if no scale is needed.
  const uint32_t* peaks;

  // Brings the largest to between 2¹⁴ and 2¹⁵. A whole warp calls this.
  __device__ float factor() const {
    if (!peaks) return 1.f;
    const uint4 own = reinterpret_cast<const uint4*>(peaks)[lane_index()];
    const int exponent = int(__reduce_max_sync(kAllLanes, max(max(own.x, own.y), max(own.z, own.w))) >> 23) - 127;
    return __int_as_float((127 + min(14 - exponent, 126)) << 23);
  }
};

// Launches a kernel if the product is in fp16 and has gates.
GateScale find_gate_scale(Context& context, const SparseProduct& product);

}  // namespace moefuse::cuda::block_sparse
