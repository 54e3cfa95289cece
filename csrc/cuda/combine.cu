// Sums each token's rows. A thread has one pack of one token's columns.
#include <algorithm>

#include "common/overrides.h"
#include "cuda/launch.cuh"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256, kMostThreads = 1024;

// kBatch rows are in flight for each thread.
template <class T, int V, int kBatch>
__device__ __forceinline__ void combine_pack(const Combine& combine, int64_t token, int column) {
  const Plan& plan = combine.plan;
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
      if (within(rows[i], plan.slots()))
        packs[i] = load<T, V>(combine.rows.data, int64_t{rows[i]} * combine.width + column);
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

template <class T, int V, int kBatch>
__global__ __launch_bounds__(kThreads) void combine_rows(const Combine combine) {
  await_inputs();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * V;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (column < combine.width && token < combine.plan.tokens) combine_pack<T, V, kBatch>(combine, token, column);
}

#if defined(MOEFUSE_WITH_SM90)
// A CTA fills a multiprocessor. They come in pairs, so that the rest are still whole clusters for the GEMM.
template <class T, int kBatch>
__global__ __launch_bounds__(kMostThreads, 1) void combine_aside(const Combine combine) {
  constexpr int V = 8;
  await_inputs();
  const unsigned packs = combine.width / V, all = packs * combine.plan.tokens;
#pragma unroll 1
  for (unsigned i = blockIdx.x * kMostThreads + threadIdx.x; i < all; i += gridDim.x * kMostThreads)
    combine_pack<T, V, kBatch>(combine, i / packs, i % packs * V);
}
#endif

}  // namespace

#if defined(MOEFUSE_WITH_SM90)
bool try_run_aside(Context& context, const Combine& combine, const Problem& next) {
  const int64_t packs = int64_t{combine.plan.tokens} * (combine.width / 8);
  if (packs == 0 || size_of(combine.rows.dtype) != 2 || !aligned_rows(combine.shared.data, combine.width) ||
      packs >> 31)
    return false;
  // It should end a little before the product does. In the time that a multiprocessor sums one value, it could do about
  // this many multiply-adds.
  constexpr double kCost = 100;
  const double values = double(combine.plan.slots() + combine.plan.tokens) * combine.width;
  const double share = kCost * values / (kCost * values + double(next.rows) * next.columns.count * next.depth);
  const int lab = overrides().lab >> 8 & 255;
  if (lab == 1) return false;
  const int pairs = lab ? lab / 2 : std::ceil(share * context.gpu().multiprocessors / 2);
  const bool pays = packs >= int64_t{kMostThreads} * context.gpu().multiprocessors && share < 0.4;
  if (!pays && overrides().tickets != 1) return false;
  with_half_type(combine.rows.dtype, [&](auto type) {
    using T = decltype(type);
    launch(context, {dim3(2 * pairs), kMostThreads, 0, 2},
           combine.plan.top_k > 4 ? combine_aside<T, 8> : combine_aside<T, 4>, combine);
  });
  return true;
}
#endif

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
