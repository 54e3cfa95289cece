// The threads that share one row: a power of two of them, from one to a whole CTA.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"

namespace moefuse::cuda {

// A team lies along x. Teams of up to a warp share their CTA with others, along y. Every thread takes part in every
// collective call, so a team past the last row stays: it reads the last row again, and writes nothing.
struct Team {
  static constexpr int kMaxLanes = 1024;
  static constexpr int kSharedThreads = 128;  // of a CTA that holds several teams

  int lane, lanes;
  bool active;
  int64_t row;

  // The smallest team that has `wanted` lanes, or the largest there is.
  static int size_for(int64_t wanted) {
    int lanes = 1;
    while (lanes < std::min<int64_t>(wanted, kMaxLanes)) lanes *= 2;
    return lanes;
  }

  static Shape shape(int64_t rows, int lanes) {
    const int teams = lanes > kWarp ? 1 : kSharedThreads / lanes;
    return {dim3(ceil_div(rows, teams)), dim3(lanes, teams)};
  }

  __device__ explicit Team(int64_t rows) : lane(threadIdx.x), lanes(blockDim.x) {
    const int64_t own = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    active = own < rows;
    row = active ? own : rows - 1;
  }

  // Calls body(this team), compiled apart for the commonest sizes, with `lanes` as a constant.
  template <class Body>
  __device__ void with_known_size(Body&& body) const {
    const auto of_size = [&](int size) {
      Team known = *this;
      known.lanes = size;
      return known;
    };
    if (lanes == 8) return body(of_size(8));
    if (lanes == 16) return body(of_size(16));
    if (lanes == 32) return body(of_size(32));
    body(*this);
  }

  // Deals the numbers below `count` out to the lanes.
  template <class Body>
  __device__ void for_each(int count, Body&& body) const {
#pragma unroll 1
    for (int i = active ? lane : count; i < count; i += lanes) body(i);
  }

  __device__ void sync() const { lanes > kWarp ? __syncthreads() : __syncwarp(); }

  // Whether `flag` holds anywhere in this team, or in another team of its warp.
  __device__ bool any(bool flag) const { return lanes > kWarp ? __syncthreads_or(flag) : __any_sync(kAllLanes, flag); }

  // Every lane gets the same bits, and the order of the operations is fixed.
  template <class T, class Operation>
  __device__ T reduce(T value, Operation operation) const {
    value = reduce_lanes(value, lanes, operation);
    if (lanes <= kWarp) return value;
    __shared__ T of_warp[kMaxLanes / kWarp];
    __syncthreads();
    if (lane % kWarp == 0) of_warp[lane / kWarp] = value;
    __syncthreads();
    return reduce_lanes(of_warp[lane & (lanes / kWarp - 1)], lanes / kWarp, operation);
  }

  template <class T>
  __device__ T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

 private:
  template <class T, class Operation>
  static __device__ T reduce_lanes(T value, int run, Operation operation) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= run) break;
      value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
};

}  // namespace moefuse::cuda
