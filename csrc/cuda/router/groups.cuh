// Routing by groups: only the experts of a token's best groups are eligible.
#pragma once

#include "cuda/router/select.cuh"

namespace moefuse::cuda {

// Unlike fmaxf, this lets NaN win.
__device__ __forceinline__ float higher_rank(float a, float b) {
  float rank;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(rank) : "f"(a), "f"(b));
  return rank;
}

// The shared memory that a team needs: the ranks with a gap after each group, and two words for each group.
__host__ __device__ inline int group_words(int experts, int groups) { return experts + 3 * groups; }

// Makes the other experts ineligible. A group may lie anywhere across the lanes, so the ranks pass through `shared`.
template <class Row>
__device__ void keep_best_groups(const Row& row, Held& ranks, int groups, int top_groups, uint32_t* shared) {
  const Team& team = row.team;
  const int size = row.experts / groups, gap = 1 - size % 2;  // An odd pitch starts each group in another bank.
  const uint32_t reciprocal = 0xffffffffu / size + 1;
  const auto group_of = [&](int i) { return __umulhi(row.expert(i), reciprocal); };
  uint32_t *places = shared, *is_kept = places + groups;
  float* members = reinterpret_cast<float*>(is_kept + groups);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (row.holds(i)) members[row.expert(i) + gap * group_of(i)] = ranks[i];
  }
  team.sync();
  team.for_each(groups, [&](int group) {
    float first = -INFINITY, second = -INFINITY;
#pragma unroll 8
    for (int i = 0; i < size; ++i) {
      const float rank = members[group * (size + gap) + i];
      second = fmaxf(second, fminf(first, rank));
      first = higher_rank(first, rank);
    }
    places[group] = place_of(canonical(first + second));
  });
  team.sync();
  team.for_each(groups, [&](int group) {
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < groups; ++other) better += places[other] < places[group] + (other < group);
    is_kept[group] = better < top_groups;
  });
  team.sync();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (row.holds(i) && !is_kept[group_of(i)]) ranks[i] = ineligible();
  }
}

}  // namespace moefuse::cuda
