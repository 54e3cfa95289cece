// Sums each token's rows. A thread has one pack of one token's columns.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;

// kBatch rows are in flight for each thread.
template <class T, int V, int kBatch>
__global__ __launch_bounds__(kThreads) void combine_rows(const Combine combine) {
  await_inputs();
  const Plan& plan = combine.plan;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * V;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (column >= combine.width || token >= plan.tokens) return;

  float sum[V] = {};
  if (combine.shared) {
    combine.shared.read(token * combine.width + column, sum);
#pragma unroll
    for (float& each : sum) each *= combine.shared_weight;
  }
  for (int first = token * plan.top_k, left = plan.top_k; left > 0; first += kBatch, left -= kBatch) {
    int rows[kBatch];
    float weights[kBatch];
    Pack<T, V> packs[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = i < left ? plan.row_of_slot()[first + i] : -1;
    with_type(combine.weights.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        weights[i] = combine.weights && i < left ? load<decltype(type), 1>(combine.weights.data, first + i)[0] : 1;
      }
    });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (within(rows[i], plan.slots()))  // If it has no row, all rows are NaN, and any will do.
        packs[i] = load<T, V>(combine.rows.data, int64_t{min(rows[i], plan.rows() - 1)} * combine.width + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!within(rows[i], plan.slots())) continue;
#pragma unroll
      for (int j = 0; j < V; ++j) sum[j] += weights[i] * packs[i][j];
    }
  }
  combine.out.write(token * combine.width + column, sum);
}

}  // namespace

void run(Context& context, const Combine& combine) {
  if (combine.plan.tokens == 0 || combine.width == 0) return;
  with_packs(combine.rows.dtype, aligned_rows(combine.shared.data, combine.width), [&](auto type, auto size) {
    const int packs = combine.width / size;
    // Split a row evenly into CTAs of whole warps, and give a CTA several tokens if their rows are short.
    const int parts = ceil_div(packs, kThreads);
    const int across = packs < kWarp ? packs : round_up(ceil_div(packs, parts), kWarp), down = kThreads / across;
    using T = decltype(type);
    constexpr int V = decltype(size)::value;
    launch(context, {dim3(ceil_div(combine.plan.tokens, down), parts), dim3(across, down)},
           combine.plan.top_k > 4 ? combine_rows<T, V, 8> : combine_rows<T, V, 4>, combine);
  });
}

}  // namespace moefuse::cuda
