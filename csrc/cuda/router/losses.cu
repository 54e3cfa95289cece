// The experts' counts, and the router's auxiliary losses. Only integers are added atomically.
#include "cuda/router/row.cuh"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

constexpr int kCountThreads = 512;
constexpr int kSlotsPerThread = 4;

__global__ __launch_bounds__(kCountThreads) void count_experts(const CountExperts count) {
  extern __shared__ int histogram[];
  for (int expert = threadIdx.x; expert < count.experts; expert += kCountThreads) histogram[expert] = 0;
  await_inputs();
  int chosen[kSlotsPerThread];
#pragma unroll
  for (int i = 0; i < kSlotsPerThread; ++i) {
    const int64_t slot = (int64_t{blockIdx.x} * kSlotsPerThread + i) * kCountThreads + threadIdx.x;
    chosen[i] = slot < count.tokens * count.top_k ? count.expert_of(slot) : -1;
  }
  __syncthreads();
#pragma unroll
  for (const int expert : chosen) {
    if (expert >= 0) atomicAdd(&histogram[expert], 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < count.experts; expert += kCountThreads) {
    if (histogram[expert]) atomicAdd(reinterpret_cast<unsigned long long*>(count.counts + expert), histogram[expert]);
  }
}

template <class Row>
__device__ float expected_count(const Held& counts, const Row& row, Softmax<float> softmax) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) sum += counts[i] * softmax(row.logits[i]);
  return row.team.sum(sum);
}

template <class T, int V>
__global__ __launch_bounds__(kMaxRouterThreads) void loss_terms(const RouterLoss loss, float* terms) {
  const Row<T, V> row(loss.logits);
  Held counts;
  row.read(loss.counts, counts);
  const auto softmax = row.softmax();
  const float term = loss.counts ? expected_count(counts, row, softmax) : softmax.logsumexp() * softmax.logsumexp();
  row.team.for_each(1, [&](int) { terms[row.team.row] = loss.mask.keeps(row.team.row) ? term : 0; });
}

__global__ __launch_bounds__(Team::kMaxLanes) void sum_terms(const RouterLoss loss, const float* terms) {
  const Team team(1);
  await_inputs();
  double sum = 0;
  int kept = 0;
#pragma unroll 8
  for (int64_t token = team.lane; token < loss.logits.tokens; token += Team::kMaxLanes) {
    sum += terms[token];
    kept += loss.mask.keeps(token);
  }
  sum = team.sum(sum);
  kept = team.sum(kept);
  if (team.lane == 0) loss.finish(sum, kept);
}

template <class T, int V>
__global__ __launch_bounds__(kMaxRouterThreads) void loss_gradient(const RouterLossGrad grad) {
  const Row<T, V> row(grad.logits);
  Held counts;
  row.read(grad.counts, counts);
  const float d_term = grad.d_loss.get<float>(0) * grad.factor.get<float>(0);
  const bool kept = grad.mask.keeps(row.team.row);
  const auto softmax = row.softmax();
  const float shift = grad.counts ? -expected_count(counts, row, softmax) : 2 * softmax.logsumexp();
  row.write(grad.d_logits, [&](int i) { return kept ? d_term * (counts[i] + shift) * softmax(row.logits[i]) : 0; });
}

}  // namespace

void run(Context& context, const CountExperts& count) {
  check(cudaMemsetAsync(count.counts, 0, count.experts * sizeof(int64_t), context.stream()), "clearing counts");
  const int blocks = ceil_div(count.tokens * count.top_k, kCountThreads * kSlotsPerThread);
  if (blocks == 0) return;
  launch(context, {dim3(blocks), kCountThreads, count.experts * int{sizeof(int)}}, count_experts, count);
}

void run(Context& context, const RouterLoss& loss) {
  float* terms = static_cast<float*>(context.scratch(loss.logits.tokens * sizeof(float)));
  with_rows(loss.logits, [&](Shape shape, auto type, auto size) {
    launch(context, shape, loss_terms<decltype(type), decltype(size)::value>, loss, terms);
  });
  launch(context, Team::shape(1, Team::kMaxLanes), sum_terms, loss, terms);
}

void run(Context& context, const RouterLossGrad& grad) {
  with_rows(grad.logits, [&](Shape shape, auto type, auto size) {
    launch(context, shape, loss_gradient<decltype(type), decltype(size)::value>, grad);
  });
}

}  // namespace moefuse::cuda
