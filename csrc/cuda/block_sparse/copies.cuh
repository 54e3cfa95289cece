// Copies into shared memory that end on a barrier: by TMA on Hopper, and by cp.async anywhere.
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/tensor_map.cuh"

namespace moefuse::cuda::block_sparse {

constexpr int kSwizzleAlignment = 1024;

// Lets the compiler drop the code for TMA where there is none.
__device__ __forceinline__ bool uses_tma(bool is_wanted) {
#if __CUDA_ARCH__ == 900
  return is_wanted;
#else
  return false;
#endif
}

// A whole warp calls this.
__device__ __forceinline__ void wait(sm90::Barrier& barrier, int parity) {
#if __CUDA_ARCH__ >= 900
  barrier.wait(parity);
#else
  // The vote tells the compiler that the warp stays together, so that it may use uniform registers.
  asm volatile(
      "{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n"
      "vote.sync.all.pred p, p, 0xffffffff; @!p bra again; }" ::"r"(barrier.address()),
      "r"(parity)
      : "memory");
#endif
}

struct Extent {
  int samples, features;
};

inline CUtensorMap map_of(const Features& activations, DType dtype, Extent whole, Extent box) {
  const int bytes = size_of(dtype);
  if (activations.lies_by_samples()) {
    return sm90::tensor_map<2>(activations.data, bytes, {whole.features, whole.samples},
                               {activations.sample_stride * bytes}, dim3(box.features, box.samples), true);
  }
  return sm90::tensor_map<2>(activations.data, bytes, {whole.samples, whole.features},
                             {activations.feature_stride * bytes}, dim3(box.samples, box.features), true);
}

template <bool kBySamples>
__device__ __forceinline__ void request_box(uint32_t to, const CUtensorMap& map, int sample, int feature,
                                            sm90::Barrier& full) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          to),
      "l"(&map), "r"(full.address()), "r"(kBySamples ? feature : sample), "r"(kBySamples ? sample : feature)
      : "memory");
#endif
}

}  // namespace moefuse::cuda::block_sparse
