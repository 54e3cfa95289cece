// The Hopper grouped GEMM. In the shell's terms, warp 1 loads by TMA, and warps 2 and 3 gather A if it is gathered. The
// consumers multiply, and meanwhile finish the previous tile.
//
// A `Loop` is one consumer warp's walk along the depth. It says what its operands are, by `T`, `kFeed`, `kA` and `kB`,
// and has `start(tile)`, `multiply_until(accumulator, tile, block)` and `finish(accumulator, tile)`. One for packed
// weights also has `decode`, the job of four more warps.
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/drain.cuh"
#include "cuda/sm90/gather_rows.cuh"
#include "cuda/sm90/load_tiles.cuh"
#include "cuda/sm90/shell.cuh"

namespace moefuse::cuda::sm90 {

// While the previous kernel ends and the first tile is found, memory would be idle. Have it bring some of B into L2.
__device__ __forceinline__ void warm_up(const Params& params) {
  const Product& product = params.product;
  const int64_t group = product.forecast.groups[blockIdx.x % product.forecast.count];
  const int64_t group_bytes = product.b.group_stride * sizeof(uint16_t), piece = params.warm_bytes / kWarp;
  const int64_t first = (blockIdx.x / product.forecast.count * kWarp + lane_index()) * piece;
  if (!within(group, int64_t{product.groups}) || first >= group_bytes) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(product.b.data) +
                                                                  group * group_bytes + first),
               "r"(int(min(piece, group_bytes - first))));
}

template <class Loop>
constexpr int kThreadsFor = kThreads + (Loop::kFeed == Feed::kPacked ? kDecoderWarps * kWarp : 0);

// A tile waits in registers beside the next. It must be narrower for fp32 results, and where decoding warps leave
// too few for an epilogue's sources.
template <class Loop, class Op>
constexpr int kWidestFor =
    kMaxSlabs - (sizeof(typename Op::Value) > 2 || (Loop::kFeed == Feed::kPacked && Op::kSources > 0));

template <class Loop, class Epilogue, bool kTransposes, class Op = typename Epilogue::template Op<typename Loop::T>>
using DrainFor = Drain<Op, kTransposes, kWidestFor<Loop, Op>>;

template <class Loop, class Epilogue, bool kTransposes>
__device__ __forceinline__ void consume(Shared& shared, const Params& params, const typename Loop::Arguments& arguments,
                                        const Epilogue& epilogue, int warp) {
  const auto op = op_of<typename Loop::T>(epilogue);
  DrainFor<Loop, Epilogue, kTransposes> drain(op, shared.staging[warp / 4], warp / 4, warp % 4);
  Accumulator<decltype(drain)::kWidest> accumulator;
  Loop loop(shared, params, arguments, warp);
  TileQueue::Position position;

  for (;;) {
    Tile tile = shared.queue.pop(position);
    if (Loop::kFeed == Feed::kPacked) tile.row_begin = tile.row0;  // It is so already, but this frees a register.
    loop.start(tile);
    // The steps of the previous tile's epilogue are spread among this tile's blocks, each in the shadow of one.
#pragma unroll 1
    for (int step = 0; step < drain.steps(); ++step) {
      loop.multiply_until(accumulator, tile,
                          min(tile.blocks, 1 + int(unsigned(step * tile.blocks) / drain.kMostSteps)));
      drain.step(step);
    }
    drain.begin(tile);
    prefetch_bias<typename Loop::T>(params.product, tile);
    loop.multiply_until(accumulator, tile, tile.blocks);
    accumulator.wait();
    if (tile.done()) return;

    loop.finish(accumulator, tile);
    accumulator.template hand_over<typename Loop::T>(params.product, tile, [&](auto pairs) { drain.take(pairs); });
  }
}

template <class Loop, class Epilogue, bool kTransposes>
__global__ __launch_bounds__(kThreadsFor<Loop>, 1)
    __cluster_dims__(kClusterSize) void grouped_gemm(const __grid_constant__ Params params,
                                                     const __grid_constant__ typename Loop::Arguments arguments,
                                                     const __grid_constant__ Epilogue epilogue) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const auto start = [&](int warp) {
    if (warp == 2 && params.warm_bytes) warm_up(params);
    if (warp > 0 || !params.starts_early) await_inputs();
  };
  const auto produce = [&](int warp) {
    if (warp == 1) {
      load_tiles<Loop::kFeed, Loop::kA, Loop::kB>(shared, params);
    } else if (params.product.gather.index) {
      gather_rows<Loop::kA>(shared, params, warp - 2);
    }
  };
  const auto multiply = [&](int warp) MOEFUSE_INLINED {
    consume<Loop, Epilogue, kTransposes>(shared, params, arguments, epilogue, warp);
  };
  if constexpr (Loop::kFeed == Feed::kPacked) {
    constexpr int kDecoderRegisters = DrainFor<Loop, Epilogue, kTransposes>::kWidest < kMaxSlabs ? 88 : 56;
    run_warps<40, kDecoderRegisters>(shared, params, start, produce, multiply,
                                     [&](int warp) MOEFUSE_INLINED { Loop::decode(shared, params, arguments, warp); });
  } else {
    run_warps<40>(shared, params, start, produce, multiply);
  }
}

}  // namespace moefuse::cuda::sm90
