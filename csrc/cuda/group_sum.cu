// Column sums of each group's rows: the gradients of biases. A CTA has one group and a few packs of its columns.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kAcross = 8, kDown = 32;
constexpr int kBatch = 4;  // rows in flight for each thread

template <class T, int V>
__global__ __launch_bounds__(kAcross* kDown) void sum_groups(const GroupSum args) {
  __shared__ float partial[kDown][kAcross * V];
  await_inputs();
  const int group = blockIdx.y, across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  const int column0 = blockIdx.x * kAcross * V, column = column0 + across * V;
  const bool good = well_formed(args.ends, args.groups, args.rows);
  const int64_t begin = good && group > 0 ? args.ends[group - 1] : 0, end = good ? args.ends[group] : 0;

  float sum[V] = {};
  for (int64_t first = begin + down; first < end && column < args.width; first += kBatch * kDown) {
    int sources[kBatch];
    float weights[kBatch];
    Pack<T, V> packs[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = first + i * kDown;
      sources[i] = row >= end ? -1 : args.gather.index ? args.gather.index[row] : row;
      weights[i] = row < end && args.row_weights ? static_cast<const float*>(args.row_weights)[row] : 1.f;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (within(sources[i], args.gather.index ? args.gather.size : args.rows)) {
        packs[i] = load<T, V>(args.source.data, sources[i] * args.source_stride + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int j = 0; j < V; ++j) sum[j] += weights[i] * packs[i][j];
    }
  }
#pragma unroll
  for (int j = 0; j < V; ++j) partial[down][across * V + j] = sum[j];
  __syncthreads();

  if (threadIdx.x < kAcross * V && column0 + threadIdx.x < args.width) {
    float total = good ? 0.f : __int_as_float(0x7fffffff);
    for (int i = 0; i < kDown; ++i) total += partial[i][threadIdx.x];
    args.out.set(int64_t{group} * args.width + column0 + threadIdx.x, total);
  }
}

}  // namespace

void run(Context& context, const GroupSum& sum) {
  if (sum.groups == 0 || sum.width == 0) return;
  const bool aligned = aligned_rows(sum.source.data, sum.source_stride) && sum.width % 8 == 0;
  with_packs(sum.source.dtype, aligned, [&](auto type, auto size) {
    launch(context, {dim3(ceil_div(sum.width, kAcross * size), sum.groups), kAcross * kDown},
           sum_groups<decltype(type), decltype(size)::value>, sum);
  });
}

}  // namespace moefuse::cuda
