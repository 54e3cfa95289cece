// Listing some of many items, in their order.
#pragma once

#include "cuda/warp.cuh"

namespace moefuse::cuda::sm90::block_sparse {

// The whole CTA calls this. The items that are `wanted` join `list` in the order of their threads, and `length` grows.
template <class Item>
__device__ void append_if(bool wanted, Item item, Item* list, int& length) {
  __shared__ int counts[kWarp];
  const unsigned flags = __ballot_sync(kAllLanes, wanted), warp = threadIdx.x / kWarp;
  if (lane_index() == 0) counts[warp] = __popc(flags);
  __syncthreads();
  const int earlier = __reduce_add_sync(kAllLanes, lane_index() < warp ? counts[lane_index()] : 0);
  if (wanted) list[length + earlier + __popc(flags & ((1u << lane_index()) - 1))] = item;
  length += __syncthreads_count(wanted);
}

}  // namespace moefuse::cuda::sm90::block_sparse
