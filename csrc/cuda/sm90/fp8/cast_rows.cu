// Casts whole rows. From 8 to 256 threads share one, so that it waits in their registers for its scale.
#include "cuda/sm90/fp8/casts.h"
#include "cuda/sm90/fp8/square.cuh"

namespace moefuse::cuda::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kHeld = 8;  // packs in each thread; a longer row's others are read twice

template <class T>
__global__ __launch_bounds__(kThreads) void cast_rows(const CastRows cast, int team_shift) {
  __shared__ uint32_t by_warp[kThreads / kWarp];
  await_inputs();
  const int team = 1 << team_shift, member = threadIdx.x & (team - 1), step = team * kPatch;
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> team_shift;
  const int width = row < cast.rows && !cast.skips(row) ? cast.width : 0;
  const auto read = [&](int column) { return load<T, kPatch>(cast.source.data, row * cast.source_stride + column); };

  Pack<T, kPatch> held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const int column = member * kPatch + i * step; column < width) held[i] = read(column);
  }
  uint32_t greatest = 0;
#pragma unroll
  for (const auto& pack : held) greatest = max(greatest, greatest_of(pack));
  const int rest = member * kPatch + kHeld * step;
  for (int column = rest; column < width; column += step) greatest = max(greatest, greatest_of(read(column)));
  for (int distance = min(team, kWarp) / 2; distance > 0; distance /= 2)
    greatest = max(greatest, __shfl_xor_sync(kAllLanes, greatest, distance));
  if (team > kWarp) {
    if (lane_index() == 0) by_warp[threadIdx.x / kWarp] = greatest;
    __syncthreads();
    for (int i = 0; i < team / kWarp; ++i) greatest = max(greatest, by_warp[(threadIdx.x - member) / kWarp + i]);
  }

  const float scale = tight_scale(greatest), factor = 1 / scale;
  if (member == 0 && width > 0) cast.scales[row] = scale;
  const auto write = [&](int column, const Pack<T, kPatch>& pack) {
    *reinterpret_cast<uint2*>(cast.codes + row * cast.width + column) = encode([&](int j) { return pack[j] * factor; });
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const int column = member * kPatch + i * step; column < width) write(column, held[i]);
  }
  for (int column = rest; column < width; column += step) write(column, read(column));
}

}  // namespace

void run(Context& context, const CastRows& cast) {
  if (cast.rows == 0) return;
  int team_shift = 3;
  while (1 << team_shift < kThreads && kHeld * kPatch << team_shift < cast.width) ++team_shift;
  with_half_type(cast.source.dtype, [&](auto type) {
    launch(context, {dim3(ceil_div(cast.rows, kThreads >> team_shift)), kThreads}, cast_rows<decltype(type)>, cast, team_shift);
  });
}

}  // namespace moefuse::cuda::sm90
