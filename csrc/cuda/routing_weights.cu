// The routing weights' part in backward: their sort into rows, and their gradient.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void sort_weights(const SortWeights sort) {
  await_inputs();
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row < sort.plan.slots()) sort.move<float>(row);
}

// kLanes threads share a row: one is enough for the slab sums, while the bias term reads a whole row of dout.
template <class T, int V, int kLanes>
__global__ __launch_bounds__(kThreads) void weight_grad(const WeightGrad grad) {
  await_inputs();
  const Plan& plan = grad.plan;
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  const int lane = threadIdx.x % kLanes;
  if (row >= plan.slots()) return;

  float sum = 0;
  if (plan.experts > 0 && row < plan.ends()[plan.experts - 1]) {
#pragma unroll 8
    for (int slab = lane; slab < grad.slabs; slab += kLanes) {
      sum += static_cast<const float*>(grad.slab_sums)[int64_t{slab} * plan.slots() + row];
    }
    if constexpr (kLanes > 1) {
      const int expert = plan.expert_of_row(row), token = plan.token_of_row()[row];
      const int width = within(expert, plan.experts) && within(token, plan.tokens) ? grad.width : 0;
#pragma unroll 4
      for (int column = lane * V; column < width; column += kLanes * V) {
        const auto dout = load<T, V>(grad.dout.data, token * grad.dout_stride + column);
        const auto bias = load<T, V>(grad.down_bias.data, int64_t{expert} * grad.width + column);
#pragma unroll
        for (int i = 0; i < V; ++i) sum += dout[i] * bias[i];
      }
      sum = sum_lanes<kLanes>(sum);
    }
  }
  const int slot = plan.slot_of_row()[row];
  if (lane == 0 && within(slot, plan.slots())) grad.out.set(slot, sum);
}

Shape threads_for(int64_t count) { return {dim3(ceil_div(count, kThreads)), kThreads}; }

}  // namespace

void run(Context& context, const SortWeights& sort) {
  if (sort.plan.slots() > 0) launch(context, threads_for(sort.plan.slots()), sort_weights, sort);
}

void run(Context& context, const WeightGrad& grad) {
  const int64_t rows = grad.plan.slots();
  if (rows == 0) return;
  if (!grad.down_bias) return launch(context, threads_for(rows), weight_grad<float, 1, 1>, grad);
  const bool aligned = aligned_rows(grad.dout.data, grad.dout_stride) && aligned_rows(grad.down_bias.data, grad.width);
  with_packs(grad.dout.dtype, aligned, [&](auto type, auto size) {
    launch(context, threads_for(rows * kWarp), weight_grad<decltype(type), decltype(size)::value, kWarp>, grad);
  });
}

}  // namespace moefuse::cuda
