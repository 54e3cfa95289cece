#include "cuda/block_sparse/gate_scale.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kThreads = kWarp * kWarp, kPack = 8;

__global__ __launch_bounds__(kThreads) void gated_peaks(const __grid_constant__ SparseProduct product,
                                                        uint32_t* peaks) {
  __shared__ uint32_t warp_peaks[kWarp];
  await_inputs();
  const int area_bits = 2 * (__ffs(product.plan.size) - 1);
  const int64_t count = int64_t{product.plan.blocks} << area_bits;
  float peak = 0;
#pragma unroll 4
  for (int64_t i = (blockIdx.x * kThreads + threadIdx.x) * kPack; i < count;
       i += GateScale::kPeaks * kThreads * kPack) {
    const float gate = static_cast<const float*>(product.gate)[i >> area_bits];
    const auto weights = gate == 0 ? Pack<Float16, kPack>{} : load<Float16, kPack>(product.w, i);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      if (const float size = fabsf(gate * weights[j]); isfinite(size)) peak = fmaxf(peak, size);
    }
  }
  const uint32_t of_warp = __reduce_max_sync(kAllLanes, __float_as_uint(peak));
  if (lane_index() == 0) warp_peaks[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  const uint32_t of_all = __reduce_max_sync(kAllLanes, warp_peaks[lane_index()]);
  if (threadIdx.x == 0) peaks[blockIdx.x] = of_all;
}

}  // namespace

GateScale find_gate_scale(Context& context, const SparseProduct& product) {
  if (product.dtype != DType::kFloat16 || !product.gate) return {};
  auto* peaks = static_cast<uint32_t*>(context.scratch(GateScale::kPeaks * sizeof(uint32_t)));
  launch(context, {GateScale::kPeaks, kThreads}, gated_peaks, product, peaks);
  return {peaks};
}

}  // namespace moefuse::cuda::block_sparse
