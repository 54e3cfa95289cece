// Barriers in shared memory, the cluster, and rings of buffers.
#pragma once

#include "cuda/mma.cuh"

namespace moefuse::cuda::sm90 {

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t peer_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Follows the last `init` and precedes `sync_cluster`.
  static __device__ void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  __device__ uint32_t address() const { return shared_address(this); }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank)) : "memory");
  }

  // Arrives, and holds the phase open until asynchronous copies have delivered `bytes`.
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  __device__ void expect_at(int rank, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(peer_address(this, rank)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void wait(int parity) {
#ifdef MOEFUSE_DEBUG
    // A deadlock ends in an error after some seconds.
    asm volatile(
        "{ .reg .pred p; .reg .u64 start, now;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@p bra done;\n"
        "mov.u64 start, %%globaltimer;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@p bra done;\n"
        "mov.u64 now, %%globaltimer; sub.u64 now, now, start; setp.lt.u64 p, now, 4000000000;\n"
        "@p bra again;\n"
        "trap;\n"
        "done: }" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred p;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@!p bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#endif
  }

 private:
  uint64_t state_;
};

// One party's position in a ring of buffers, each with a "full" and an "empty" barrier.
template <int kSize>
struct Ring {
  unsigned count = 0;

  __device__ int slot() const { return count % kSize; }
  __device__ int previous_slot() const { return (count - 1) % kSize; }
  __device__ int full_parity() const { return count / kSize % 2; }
  __device__ int empty_parity() const { return full_parity() ^ 1; }  // The first lap finds every buffer empty.
  __device__ void advance() { ++count; }

  static_assert((kSize & (kSize - 1)) == 0, "a power of two keeps the position cheap, and right when it wraps");
};

}  // namespace moefuse::cuda::sm90
