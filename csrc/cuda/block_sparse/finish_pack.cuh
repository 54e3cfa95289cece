// From the sums of a block-sparse weight gradient to its results.
#pragma once

#include "common/block_sparse.h"

namespace moefuse::cuda::block_sparse {

constexpr int kFinishedAtOnce = 4;

__device__ __forceinline__ float gate_of(const SparseWeightGrad& grad, int64_t block) {
  return grad.gate ? static_cast<const float*>(grad.gate)[block] : 1.f;
}

// Writes some elements of `out` from `index` on, and returns their share of the gate's gradient. `read_sums` gives
// their part of S, while the other loads are in flight.
template <class ReadSums>
__device__ __forceinline__ float finish_pack(const SparseWeightGrad& grad, int64_t index, float gate,
                                             ReadSums read_sums) {
  const float scale = static_cast<float>(grad.alpha) * gate, beta = grad.beta;
  float sums[kFinishedAtOnce] = {}, weights[kFinishedAtOnce] = {}, result[kFinishedAtOnce] = {}, dot = 0;
  if (grad.gate_grad) Floats{const_cast<void*>(grad.w), grad.dtype}.read(index, weights);
  if (grad.out && beta != 0) grad.out.read(index, result);
  read_sums(sums);
#pragma unroll
  for (int i = 0; i < kFinishedAtOnce; ++i) {
    dot += sums[i] * weights[i];
    result[i] = (gate == 0 ? 0.f : scale * sums[i]) + beta * result[i];
  }
  if (grad.out) grad.out.write(index, result);
  return dot;
}

}  // namespace moefuse::cuda::block_sparse
