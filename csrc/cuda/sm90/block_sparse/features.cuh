// Activations as operands of TMA and wgmma.
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/slab.cuh"
#include "cuda/sm90/tensor_map.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kElementBytes = 2;

// One layer, from which TMA copies slabs, with zeros past the last sample.
inline CUtensorMap map_of(const Features& array, int samples, int features) {
  const bool by_samples = array.lies_by_samples();
  const int64_t stride = (by_samples ? array.sample_stride : array.feature_stride) * kElementBytes;
  return tensor_map<3>(array.data, kElementBytes, {by_samples ? features : samples, by_samples ? samples : features, 1},
                       {stride, stride}, {kSlab, kSlab}, true);
}

template <class Body>
void with_major(bool along_depth, Body&& body) {
  if (along_depth) return body(std::integral_constant<Major, Major::kDepth>{});
  body(std::integral_constant<Major, Major::kOuter>{});
}

}  // namespace moefuse::cuda::sm90::block_sparse
