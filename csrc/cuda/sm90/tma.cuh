// Copies from global to shared memory by the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "cuda/sm90/barrier.cuh"

namespace moefuse::cuda::sm90 {

// What `createpolicy` gives for whole accesses.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define MOEFUSE_TMA(rank, multicast, corner, mask)                                                                 \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast       \
               ".L2::cache_hint [%0], [%1, {" corner "}], [%2], " mask "%8;" ::"r"(shared_address(to)),            \
               "l"(&map), "r"(barrier.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(uint16_t{0b11}), \
               "l"(uint64_t(eviction))                                                                             \
               : "memory")

// Copies the box whose corner is `at`, in a map of 3 or 4 axes; perhaps to the same place in both CTAs of the cluster.
template <int kRank>
__device__ __forceinline__ void load_box(void* to, const CUtensorMap& map, int4 at, Barrier& barrier,
                                         Eviction eviction = Eviction::kNormal, bool to_both = false) {
  if (to_both) {
    if constexpr (kRank == 3) MOEFUSE_TMA("3d", ".multicast::cluster", "%3, %4, %5", "%7, ");
    if constexpr (kRank == 4) MOEFUSE_TMA("4d", ".multicast::cluster", "%3, %4, %5, %6", "%7, ");
  } else {
    if constexpr (kRank == 3) MOEFUSE_TMA("3d", "", "%3, %4, %5", "");
    if constexpr (kRank == 4) MOEFUSE_TMA("4d", "", "%3, %4, %5, %6", "");
  }
}

#undef MOEFUSE_TMA

// Arrives at the other CTA's `barrier`, and holds it until `bytes` from here on have been copied to the same place
// there.
__device__ __forceinline__ void send_to_peer(const void* from, int bytes, Barrier& barrier) {
  const int peer = cluster_rank() ^ 1;
  barrier.expect_at(peer, bytes);
  if (bytes == 0) return;
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(peer_address(from, peer)), "r"(shared_address(from)), "r"(bytes), "r"(peer_address(&barrier, peer))
               : "memory");
}

// Makes this thread's writes to shared memory visible to wgmma and to TMA.
__device__ __forceinline__ void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace moefuse::cuda::sm90
