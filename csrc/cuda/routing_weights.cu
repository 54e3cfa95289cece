// The routing weights' part in backward: their sort into rows, and their gradient.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void sort_weights(const SortWeights sort) {
  await_inputs();
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row < sort.order.rows) sort.move<float>(row);
}

// kLanes threads share a slot: one is enough for the slab sums, while the other term reads a whole row of a token.
template <class T, int V, int kLanes>
__global__ __launch_bounds__(kThreads) void weight_grad(const WeightGrad grad) {
  await_inputs();
  const Order& order = grad.order;
  const int64_t turn = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  const int lane = threadIdx.x % kLanes;
  if (turn >= order.slot_count()) return;
  // The slab sums lie in the order of the rows. In that of the slots, a token comes from memory once.
  const int row = kLanes > 1 ? order.row_of(turn) : turn, slot = kLanes > 1 ? turn : order.slot_of(turn);

  float sum = 0;
  if (row >= 0 && order.is_grouped(row)) {
#pragma unroll 8
    for (int slab = lane; slab < grad.slabs; slab += kLanes) {
      sum += static_cast<const float*>(grad.slab_sums)[int64_t{slab} * order.rows + row];
    }
    if (grad.powers) sum /= grad.powers[row];
    if constexpr (kLanes > 1) {
      const int expert = order.expert_of(row), token = order.token_of(row);
      const int width = expert < order.experts && token >= 0 ? grad.width : 0;
      const int64_t partner = grad.partners_by_row ? row : expert;
#pragma unroll 4
      for (int column = lane * V; column < width; column += kLanes * V) {
        const auto left = load<T, V>(grad.tokens.data, token * grad.token_stride + column);
        const auto right = load<T, V>(grad.partners.data, partner * grad.width + column);
#pragma unroll
        for (int i = 0; i < V; ++i) sum += left[i] * right[i];
      }
      sum = sum_lanes<kLanes>(sum);
    }
  }
  if (lane == 0 && slot >= 0) grad.out.set(slot, sum);
}

Shape threads_for(int64_t count) { return {dim3(ceil_div(count, kThreads)), kThreads}; }

}  // namespace

void run(Context& context, const SortWeights& sort) {
  if (sort.order.rows > 0) launch(context, threads_for(sort.order.rows), sort_weights, sort);
}

void run(Context& context, const WeightGrad& grad) {
  const int64_t slots = grad.order.slot_count();
  if (slots == 0) return;
  if (!grad.partners) return launch(context, threads_for(slots), weight_grad<float, 1, 1>, grad);
  const bool aligned =
      aligned_rows(grad.tokens.data, grad.token_stride) && aligned_rows(grad.partners.data, grad.width);
  with_packs(grad.tokens.dtype, aligned, [&](auto type, auto size) {
    launch(context, threads_for(slots * kWarp), weight_grad<decltype(type), decltype(size)::value, kWarp>, grad);
  });
}

}  // namespace moefuse::cuda
