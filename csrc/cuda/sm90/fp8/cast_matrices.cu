// Casts weights. A CTA takes one block.
#include "cuda/sm90/fp8/casts.h"
#include "cuda/sm90/fp8/square.cuh"

namespace moefuse::cuda::sm90 {
namespace {

// T is uint8_t for weights that are cast already.
template <class T>
__global__ __launch_bounds__(kSquareThreads) void cast_matrices(const CastMatrices cast) {
  await_inputs();
  const int along = ceil_div(cast.length, kFp8Block), across = blockIdx.x % along, down = blockIdx.x / along;
  const int top = down * kFp8Block, left = across * kFp8Block, group = blockIdx.y;
  const bool exists = top + patch_top() < cast.lines && left + patch_left() < cast.length;
  const T* source = static_cast<const T*>(cast.source.data) + group * cast.group_stride +
                    (top + patch_top()) * cast.line_stride + left + patch_left();
  uint2 codes[kPatch];
  if constexpr (sizeof(T) == 1) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) codes[i] = exists ? *reinterpret_cast<const uint2*>(source + i * cast.line_stride) : uint2{};
  } else {
    __shared__ uint32_t by_warp[kSquareThreads / kWarp];
    Pack<T, kPatch> packs[kPatch] = {};
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      if (exists) packs[i] = load<T, kPatch>(source, i * cast.line_stride);
    }
    uint32_t greatest = 0;
#pragma unroll
    for (const auto& pack : packs) greatest = max(greatest, greatest_of(pack));
    greatest = __reduce_max_sync(kAllLanes, greatest);
    if (lane_index() == 0) by_warp[threadIdx.x / kWarp] = greatest;
    __syncthreads();
#pragma unroll
    for (const uint32_t each : by_warp) greatest = max(greatest, each);
    const float scale = power_scale(greatest), factor = reciprocal(scale);
    if (threadIdx.x == 0)
      cast.scales[group * cast.scales_group_stride + down * cast.scales_line_stride + across * cast.scales_length_stride] = scale;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) codes[i] = encode([&](int j) { return packs[i][j] * factor; });
  }
  if (cast.flips) transpose(codes);
  const int line = cast.flips ? left : top, place = cast.flips ? top : left;
  store_square(cast.codes + group * cast.codes_group_stride + line * cast.codes_line_stride + place, cast.codes_line_stride,
               (cast.flips ? cast.length : cast.lines) - line, cast.codes_length - place, codes);
}

}  // namespace

void run(Context& context, const CastMatrices& cast) {
  if (cast.groups == 0) return;
  const Shape shape = {dim3(ceil_div(cast.lines, kFp8Block) * ceil_div(cast.length, kFp8Block), cast.groups), kSquareThreads};
  if (cast.is_cast) return launch(context, shape, cast_matrices<uint8_t>, cast);
  with_cuda_type(cast.source.dtype, [&](auto type) { launch(context, shape, cast_matrices<decltype(type)>, cast); });
}

}  // namespace moefuse::cuda::sm90
