// A warp copies one row.
#include "cuda/sort_rows.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBatch = 4;  // loads in flight for each lane

__global__ __launch_bounds__(kWarps* kWarp) void sort_rows(const SortRows sort) {
  await_inputs();
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (row >= sort.rows) return;
  const int token = sort.gather.index[row];
  const int readable = within(token, sort.gather.size) ? sort.width : 0;
  for (int first = lane_index(); first < sort.width; first += kBatch * kWarp) {
    uint4 chunks[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int chunk = first + i * kWarp; chunk < readable)
        chunks[i] = static_cast<const uint4*>(sort.source)[token * sort.source_stride + chunk];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int chunk = first + i * kWarp; chunk < sort.width)
        static_cast<uint4*>(sort.out)[row * sort.width + chunk] = chunks[i];
    }
  }
}

}  // namespace

void SortRows::run(Context& context) const {
  if (rows > 0) launch(context, {dim3(ceil_div(rows, kWarps)), kWarps * kWarp}, sort_rows, *this);
}

}  // namespace moefuse::cuda
