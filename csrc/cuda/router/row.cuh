// A token's logits in the registers of a team.
#pragma once

#include "common/router.h"
#include "cuda/team.cuh"

namespace moefuse::cuda {

// Experts in each lane. With few lanes to a token, one shuffle serves several tokens.
constexpr int kHeld = 16;
constexpr int kMaxRouterThreads = 256;  // enough for 4096 experts

using Held = float[kHeld];

template <class T, int V>
struct Row {
  Team team;
  int experts;
  Held logits;  // -inf past the last expert

  __device__ explicit Row(const Logits& all) : team(all.tokens), experts(all.experts) {
    const T* row = all.row<T>(team.row);
    Pack<T, V> packs[kHeld / V];
    await_inputs();
#pragma unroll
    for (int i = 0; i < kHeld; i += V) {
      float absent[V];
#pragma unroll
      for (float& each : absent) each = -INFINITY;
      packs[i / V] = holds(i) ? load<T, V>(row, expert(i)) : Pack<T, V>::round(absent);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) logits[i] = packs[i / V][i % V];
  }

  __device__ int expert(int i) const { return (i / V * team.lanes + team.lane) * V + i % V; }
  __device__ bool holds(int i) const { return expert(i - i % V) < experts; }

  // Reads this lane's part of an array with one number for each expert. What is absent is 0.
  template <class Number>
  __device__ void read(const Number* array, Held& values) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += V) {
      const auto pack = array && holds(first) ? load<Number, V>(array, expert(first)) : Pack<Number, V>{};
#pragma unroll
      for (int i = 0; i < V; ++i) values[first + i] = pack.item[i];
    }
  }

  __device__ Softmax<float> softmax() const {
    float max = logits[0], sum = 0;
#pragma unroll
    for (const float logit : logits) max = fmaxf(max, logit);
    max = team.reduce(max, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (const float logit : logits) sum += exponential(logit - max);
    return {max, __fdividef(1, team.sum(sum))};
  }

  // Fills this token's row of `out`, which is like the logits, with value(i) at expert(i).
  template <class Value>
  __device__ void write(void* out, Value&& value) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += V) {
      float values[V];
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = value(first + i);
      if (team.active && holds(first)) store(out, team.row * experts + expert(first), Pack<T, V>::round(values));
    }
  }
};

// Calls `body` with the launch shape that gives each token a team, and with what `with_packs` passes.
template <class Body>
void with_rows(const Logits& logits, Body&& body) {
  if (logits.tokens == 0) return;
  const Shape shape = Team::shape(logits.tokens, Team::size_for(ceil_div(logits.experts, kHeld)));
  with_packs(logits.values.dtype, logits.experts * size_of(logits.values.dtype) % 16 == 0,
             [&](auto type, auto size) { body(shape, type, size); });
}

}  // namespace moefuse::cuda
