// The main loop for packed weights. Four warps decode each stage in place, between the loader and the consumers. Those
// multiply 16-bit operands, so forward, dgrad, LoRA and all epilogues are as for floats.
#pragma once

#include "cuda/sm90/packed/lines.cuh"
#include "cuda/sm90/walk.cuh"

namespace moefuse::cuda::sm90 {

// A warp decodes 32 lines of two slabs, or of one if the cluster shares B, and then sends them to the other CTA too.
// So it arrives twice for each stage: both times here, or once in each CTA.
template <class Decoder, Major kB>
__device__ __forceinline__ void decode_tile(Shared& shared, const Params& params, const Decoding& decoding,
                                            const Tile& tile, StageRing& ring, int warp) {
  const int first = own_slab(tile.shares_b, warp / 2);
  const int last = !tile.shares_b && first + 2 < tile.slabs ? first + 2 : first;
  const int top = warp % 2 * kWarp, line = top + lane_index();
  const auto hand_on = [&](int bytes) {
    fence_for_wgmma();
    __syncwarp();
    if (elect_one()) {
      Barrier& decoded = shared.decoded[ring.slot()];
      tile.shares_b ? send_to_peer(&shared.stage(ring).b[first].at(top, 0), bytes, decoded) : decoded.arrive();
      decoded.arrive();
    }
    __syncwarp();
    ring.advance();
  };

  int block = 0;
  if (const int coded_blocks = params.own_blocks(tile); coded_blocks > 0 && first < tile.slabs) {
    const ScaleFinder<kB> of_first(decoding, params.product.columns, tile, first, line),
        of_last(decoding, params.product.columns, tile, last, line);
    LineScales scales = of_first.template fetch<Decoder>(decoding, tile.group, 0), next;
#pragma unroll 1
    for (int slab = first; block < coded_blocks; scales = next) {
      if (slab == first) shared.full[ring.slot()].wait(ring.full_parity());
      const bool is_last = slab == last;
      block += is_last;
      decode_line<Decoder>(decoding, shared.stage(ring).b[slab], line, scales, [&] {
        const ScaleFinder<kB> finder = is_last ? of_first : of_last;
        next = finder.template fetch<Decoder>(decoding, tile.group, min(block, coded_blocks - 1));
      });
      if (is_last) hand_on(sizeof(Slab) / 2);
      slab = is_last ? first : last;
    }
  }
#pragma unroll 1
  for (; block < tile.blocks; ++block) {  // These come as floats, or hold nothing of this warp's.
    shared.full[ring.slot()].wait(ring.full_parity());
    hand_on(0);
  }
}

template <class Input, Major kMajorB>
class PackedLoop : public Walk {
 public:
  using T = Input;
  using Arguments = Decoding;
  static constexpr Feed kFeed = Feed::kPacked;
  static constexpr Major kA = Major::kDepth, kB = kMajorB;

  __device__ PackedLoop(Shared& shared, const Params& params, const Decoding&, int warp) : Walk(shared, params, warp) {}

  static __device__ __forceinline__ void decode(Shared& shared, const Params& params, const Decoding& decoding,
                                                int warp) {
    with_decoder<T>(decoding.w, [&](auto decoder) MOEFUSE_INLINED {
      TileQueue::Position position;
      StageRing ring(params.tiling);
      for (Tile tile = shared.queue.pop(position); !tile.done(); tile = shared.queue.pop(position))
        decode_tile<decltype(decoder), kB>(shared, params, decoding, tile, ring, warp);
    });
  }

  template <int kWidest>
  __device__ __forceinline__ void multiply_until(Accumulator<kWidest>& accumulator, const Tile& tile, int end) {
    // With 16 warps a CTA starts with 128 registers a thread, and ptxas refuses an instruction that needs more.
    constexpr int kAtOnce = kWidest > 3 ? 2 : kWidest;
    with_slabs(accumulator, tile, [&](auto slabs) MOEFUSE_INLINED {
      constexpr int kSlabs = decltype(slabs)::value;
#pragma unroll 1
      for (; block_ < end; ++block_, ring_.advance()) {
        // Decoding takes up stages too, so the last one is freed before the next is awaited.
        cute::warpgroup_wait<0>();
        if (block_ > 0) shared_.release(ring_.previous_slot());
        shared_.decoded[ring_.slot()].wait(ring_.full_parity());
        Stage& stage = shared_.stage(ring_);
        if constexpr (kSlabs > 0)
          accumulator.template multiply<T, kA, kB, kSlabs, kAtOnce>(stage.a(warp_ / 4), stage.b[0], block_ > 0);
      }
    });
  }
};

}  // namespace moefuse::cuda::sm90
