// Starts an output for the Finalize epilogue. A warp fills a stretch of one row at a time.
#include <algorithm>

#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8, kCtasPerSm = 4;
constexpr int kRounds = 4;  // packs of each lane in a stretch

// Returns whether the list is well formed, and writes its ends if there is a place for them.
__device__ bool read_group_list(const GroupList& list, int32_t* ends) {
  bool good = true;
  for (int first = 0, total = 0; first < list.groups; first += kWarp) {
    const int group = first + lane_index();
    const int64_t value = group < list.groups ? list.values[group] : 0;
    const int end = list.counts ? total + running_sum(value) : value;
    const int before = __shfl_up_sync(kAllLanes, end, 1), begin = lane_index() > 0 ? before : total;
    const bool rises = within(value, list.rows + int64_t{1}) && begin <= end && end <= list.rows;
    good &= __all_sync(kAllLanes, rises || group >= list.groups);
    if (ends && group < list.groups) ends[group] = good ? end : -1;
    total = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return good;
}

template <int V>
__global__ __launch_bounds__(kWarps* kWarp, kCtasPerSm) void start_output(const StartOutput start) {
  await_inputs();
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
  const float base = read_group_list(start.list, warp == 0 ? start.ends : nullptr) ? 0.f : __int_as_float(0x7fffffff);
  const int stretches = ceil_div(start.width, kRounds * kWarp * V);
  for (int64_t index = warp; index < int64_t{start.rows} * stretches; index += gridDim.x * kWarps) {
    const int row = index / stretches, first = (index % stretches * kRounds * kWarp + lane_index()) * V;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (const int column = first + round * kWarp * V; column < start.width) start.fill<float, V>(row, column, base);
    }
  }
}

}  // namespace

void run(Context& context, const StartOutput& start) {
  const int size = start.width % 4 == 0 ? 4 : 1;
  const int64_t stretches = int64_t{start.rows} * ceil_div(start.width, kRounds * kWarp * size);
  const int ctas = std::clamp<int64_t>(ceil_div(stretches, kWarps), 1, kCtasPerSm * context.gpu().multiprocessors);
  launch(context, {dim3(ctas), kWarps * kWarp}, size == 4 ? start_output<4> : start_output<1>, start);
}

}  // namespace moefuse::cuda
