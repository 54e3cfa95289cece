// Copies each token's row to the places of its slots. A warp copies one row.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBatch = 4;  // loads in flight for each lane

template <class T, int V>
__device__ __forceinline__ void copy_row(const SortRows& sort, int64_t row) {
  const int token = sort.order.is_grouped(row) ? sort.order.token_of(row) : -1;
  const auto for_each_pack = [&](auto body) {
    for (int first = lane_index() * V; first < sort.width; first += kBatch * kWarp * V) {
      Pack<T, V> packs[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int column = first + i * kWarp * V; token >= 0 && column < sort.width)
          packs[i] = load<T, V>(sort.source.data, token * sort.source_stride + column);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int column = first + i * kWarp * V; column < sort.width) body(column, packs[i]);
      }
    }
  };

  float* weights = static_cast<float*>(sort.row_weights);
  float factor = weights ? weights[row] : 1;
  if (sort.powers) {
    float greatest = 0;
    for_each_pack([&](int, Pack<T, V> pack) {
#pragma unroll
      for (int j = 0; j < V; ++j) greatest = fmaxf(greatest, fabsf(pack[j]));
    });
    const float power =
        SortRows::power_for(factor, bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<int>(greatest))));
    if (lane_index() == 0) sort.powers[row] = power, weights[row] = factor / power;
    factor = power;
  }
  for_each_pack([&](int column, Pack<T, V> pack) {
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j) values[j] = factor * pack[j];
    store(sort.out, row * sort.out_stride + column, Pack<T, V>::round(values));
  });
}

// In the order of the slots, a token's row comes from memory once.
template <class T, int V>
__global__ __launch_bounds__(kWarps* kWarp) void sort_rows(const SortRows sort) {
  await_inputs();
  const Order& order = sort.order;
  const int64_t turn = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (turn >= order.slot_count()) return;
  const int row = order.tokens.index ? order.row_of(turn) : turn;
  if (row >= 0 && order.is_grouped(row)) copy_row<T, V>(sort, row);
  if (turn < order.rows && !order.is_grouped(turn)) copy_row<T, V>(sort, turn);
}

}  // namespace

void run(Context& context, const SortRows& sort) {
  if (sort.order.rows == 0) return;
  const bool aligned =
      aligned_rows(sort.source.data, sort.source_stride) && aligned_rows(sort.out, sort.out_stride | sort.width);
  with_packs(sort.source.dtype, aligned, [&](auto type, auto size) {
    launch(context, {dim3(ceil_div(sort.order.slot_count(), kWarps)), kWarps * kWarp},
           sort_rows<decltype(type), decltype(size)::value>, sort);
  });
}

}  // namespace moefuse::cuda
