// What the Hopper GEMMs have in common: persistent clusters of two CTAs, whose warps each have one job.
//
//   warp 0       finds the next pair of tiles (first CTA only)
//   warps 1-3    fill the stages
//   warps 4-11   multiply
//   warps 12-15  decode the stages, in a kernel that has these
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

// With `tickets`, a counter, tiles go to whichever cluster is free; otherwise in a fixed rotation.
__device__ __forceinline__ void schedule(TileQueue& queue, const Problem& problem, const Tiling& tiling, int* tickets) {
  Scheduler scheduler(problem, tiling);
  TileQueue::Position position;
  for (int turn = blockIdx.x / kClusterSize;; turn += gridDim.x / kClusterSize) {
    queue.wait_for_room(position);
    int ticket = turn;
    if (tickets) {
      // A ticket held in reserve is lost to the balance, which matters where one tile can take very long.
      if (problem.split == Split::kDepth) queue.wait_until_read(position);
      ticket = uniform(lane_index() == 0 ? atomicAdd(tickets, 1) : 0);
    }
    const Tile tile = scheduler.find(ticket, lane_index() % kClusterSize);
    queue.push(position, tile);
    if (tile.done()) break;
  }
  queue.wait_until_read(position);  // The peer's last arrivals must land before this CTA ends.
}

// A kernel's whole body. `start(warp)` ends in `await_inputs`. The first four warps keep kProducerRegisters each, and
// any that decode kDecoderRegisters. The consumers get the rest.
template <int kProducerRegisters, int kDecoderRegisters = 0, class AnyShared, class AnyParams, class Start,
          class Produce, class Consume, class Decode = std::nullptr_t>
__device__ __forceinline__ void run_warps(AnyShared& shared, const AnyParams& params, Start start, Produce produce,
                                          Consume consume, Decode decode = {}) {
  constexpr int kConsumerRegisters = (512 - kProducerRegisters - kDecoderRegisters) / kConsumerGroups / 8 * 8;
  const int warp = uniform(threadIdx.x / kWarp);
  if (threadIdx.x == 0) shared.init(params.product.gather.index != nullptr);
  if (threadIdx.x == kWarp) params.prefetch_maps();
  __syncthreads();
  sync_cluster();
  start(warp);

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp > 0) {
      produce(warp);
    } else if (cluster_rank() == 0) {
      schedule(shared.queue, params.product, params.tiling, params.tickets);
    }
    sync_cluster();  // A CTA must outlive whatever its peer sends it.
  } else if (kDecoderRegisters == 0 || warp < 4 + kConsumerWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    consume(warp - 4);
    sync_cluster();
  } else if constexpr (kDecoderRegisters > 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kDecoderRegisters));
    decode(warp - 4 - kConsumerWarps);
    sync_cluster();
  }
}

}  // namespace moefuse::cuda::sm90
