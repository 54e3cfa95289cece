// The router: one kernel forward and one backward.
#include "cuda/router/groups.cuh"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

// A team's shared memory holds what `select_best` writes, and after it what `keep_best_groups` needs.
__host__ __device__ int shared_words(const Route& route) {
  return route.weighting.top_k + 1 + (route.drops_groups() ? group_words(route.logits.experts, route.groups) : 0);
}

template <class T, int V>
__device__ Slots<T, Team> slots_of(const Row<T, V>& row, const Logits& logits, Weighting weighting,
                                   const int32_t* ids) {
  const auto softmax = weighting.softmax ? row.softmax() : Softmax<float>{};
  return {row.team, weighting, row.experts, logits.row<T>(row.team.row), softmax, ids};
}

template <class Row>
__device__ void choose(const Route& route, const Row& row, Softmax<float> softmax, int32_t* ids) {
  const int top_k = route.weighting.top_k;
  Held ranks;
  if (route.ranks_by_score()) {
    row.read(static_cast<const float*>(route.bias), ranks);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      ranks[i] = row.holds(i) ? canonical(route.weighting.score(softmax, row.logits[i]) + ranks[i]) : ineligible();
    }
  } else {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) ranks[i] = canonical(row.logits[i]);
  }
  if (route.drops_groups()) {
    keep_best_groups(row, ranks, route.groups, route.top_groups, reinterpret_cast<uint32_t*>(ids + top_k + 1));
  }
  select_best(row, ranks, top_k, ids);
}

// Four CTAs to a multiprocessor leave 64 registers. That is enough for rows read in packs, and only on Hopper.
#if __CUDA_ARCH__ == 900
constexpr int kCtasWithPacks = 4;
#else
constexpr int kCtasWithPacks = 2;
#endif

template <class T, int V>
__global__ __launch_bounds__(kMaxRouterThreads, V > 1 ? kCtasWithPacks : 2) void route_tokens(const Route route) {
  extern __shared__ int32_t shared[];
  const Row<T, V> row(route.logits);
  const Team& team = row.team;
  const int top_k = route.weighting.top_k;
  const int64_t first_slot = team.row * top_k;
  int32_t* ids = shared + threadIdx.y * shared_words(route);

  const auto slots = slots_of(row, route.logits, route.weighting, ids);
  if (route.replay.data) {
    team.for_each(top_k, [&](int slot) { ids[slot] = route.replayed(first_slot + slot); });
  } else {
    choose(route, row, slots.softmax, ids);
  }
  team.sync();
  team.for_each(top_k, [&](int slot) { route.ids[first_slot + slot] = ids[slot]; });
  slots.weigh(static_cast<float*>(route.weights) + first_slot);
}

template <class T, int V>
__global__ __launch_bounds__(kMaxRouterThreads) void route_gradient(const RouteGrad grad) {
  const Row<T, V> row(grad.logits);
  const int64_t token = row.team.row, first_slot = token * grad.weighting.top_k;
  const auto slots = slots_of(row, grad.logits, grad.weighting, grad.ids + first_slot);
  const float* d_weights = static_cast<const float*>(grad.d_weights) + first_slot;
  slots.differentiate(d_weights, static_cast<T*>(grad.d_logits) + token * row.experts, [&](float front) {
    row.write(grad.d_logits, [&](int i) { return front == 0 ? 0 : -front * slots.softmax(row.logits[i]); });
  });
}

}  // namespace

void run(Context& context, const Route& route) {
  with_rows(route.logits, [&](Shape shape, auto type, auto size) {
    shape.shared_bytes = shape.threads.y * shared_words(route) * sizeof(int32_t);
    launch(context, shape, route_tokens<decltype(type), decltype(size)::value>, route);
  });
}

void run(Context& context, const RouteGrad& grad) {
  with_rows(grad.logits, [&](Shape shape, auto type, auto size) {
    launch(context, shape, route_gradient<decltype(type), decltype(size)::value>, grad);
  });
}

}  // namespace moefuse::cuda
