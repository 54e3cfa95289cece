// Quantises activations, and measures a tensor.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kRowThreads = 128, kMeasureThreads = 256;

// A warp or the whole CTA reads a row twice, the second time from the cache.
template <class T, int V>
__global__ __launch_bounds__(kRowThreads) void quantize_rows(const QuantizeRows args) {
  __shared__ float warps[kRowThreads / kWarp];
  await_inputs();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;
  float most = 0;
#pragma unroll 4
  for (int column = threadIdx.x * V; column < args.width; column += blockDim.x * V) {
    const auto pack = load<T, V>(args.source.data, row * args.stride + column);
#pragma unroll
    for (int i = 0; i < V; ++i) most = greater_magnitude(most, pack[i]);
  }
  most = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(most)));
  if (blockDim.x > kWarp) {
    warps[threadIdx.x / kWarp] = most;
    __syncthreads();
    for (const float each : warps) most = greater_magnitude(most, each);
  }

  const float scale = most / args.kMost;
  if (threadIdx.x == 0) args.scales[row] = scale;
  for (int column = threadIdx.x * V; column < args.width; column += blockDim.x * V) {
    const auto pack = load<T, V>(args.source.data, row * args.stride + column);
    Pack<int8_t, V> rounded;
#pragma unroll
    for (int i = 0; i < V; ++i) rounded.item[i] = args.round(pack[i], scale);
    store(args.out, row * args.width + column, rounded);
  }
}

template <class T, int V>
__global__ __launch_bounds__(kMeasureThreads) void measure(const Measure args) {
  __shared__ double memory[kMeasureThreads * sizeof(Tally) / sizeof(double)];
  Tally* tallies = reinterpret_cast<Tally*>(memory);
  await_inputs();
  const int64_t thread = blockIdx.x * kMeasureThreads + threadIdx.x, packs = args.count / V;
  Tally tally;
#pragma unroll 2
  for (int64_t index = thread; index < packs; index += gridDim.x * kMeasureThreads) {
    const auto pack = load<T, V>(args.values.data, index * V);
#pragma unroll
    for (int i = 0; i < V; ++i) tally.add(args.tally(pack[i]));
  }
  if (thread < args.count % V) tally.add(args.tally(load<T, 1>(args.values.data, packs * V + thread)[0]));

  for (int half = kMeasureThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < 2 * half) tallies[threadIdx.x] = tally;
    __syncthreads();
    if (threadIdx.x < half) tally.add(tallies[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) args.tallies[blockIdx.x] = tally;
}

}  // namespace

void run(Context& context, const QuantizeRows& args) {
  if (args.rows == 0) return;
  const int across = args.width <= 1024 ? kWarp : kRowThreads, down = kRowThreads / across;
  with_packs(args.source.dtype, aligned_rows(args.source.data, args.stride) && args.width % 8 == 0,
             [&](auto type, auto size) {
               launch(context, {dim3(ceil_div(args.rows, down)), dim3(across, down)},
                      quantize_rows<decltype(type), decltype(size)::value>, args);
             });
}

void run(Context& context, const Measure& args) {
  with_cuda_type(args.values.dtype, [&](auto type) {
    launch(context, {dim3(args.parts), kMeasureThreads}, measure<decltype(type), 16 / sizeof(type)>, args);
  });
}

}  // namespace moefuse::cuda
