// What every main loop keeps track of: its place in the ring of stages and in the tile's depth.
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90 {

class Walk {
 public:
  __device__ Walk(Shared& shared, const Params& params, int warp)
      : shared_(shared), params_(params), ring_(params.tiling), warp_(warp) {}

  __device__ void start(const Tile&) { block_ = 0; }

  // The accumulator is at rest.
  template <class Sums>
  __device__ void finish(Sums&, const Tile& tile) {
    if (tile.blocks > 0) shared_.release(ring_.previous_slot());
  }

 protected:
  // Calls `body` with the number of slabs that this warpgroup multiplies, as a constant. It is 0 if it has no rows.
  template <int kWidest, class Body>
  __device__ __forceinline__ void with_slabs(const Accumulator<kWidest>&, const Tile& tile, Body body) const {
    const int slabs = tile.has_rows_from(warp_ / 4 * kSlab) ? tile.slabs : 0;
    if constexpr (kWidest > 3) {
      if (slabs > 3) return body(std::integral_constant<int, 4>{});
    }
    if (slabs > 2) return body(std::integral_constant<int, 3>{});
    if (slabs > 1) return body(std::integral_constant<int, 2>{});
    if (slabs > 0) return body(std::integral_constant<int, 1>{});
    body(std::integral_constant<int, 0>{});
  }

  // Starts on the current stage, and waits for the one before.
  template <class Input, Major kA, Major kB, int kSlabs, class Sums>
  __device__ __forceinline__ void multiply(Sums& accumulator) {
    if constexpr (kSlabs > 0) {
      Stage& stage = shared_.stage(ring_);
      accumulator.template multiply<Input, kA, kB, kSlabs>(stage.a(warp_ / 4), stage.b[0], block_ > 0);
      accumulator.wait_for_earlier();
    }
  }

  __device__ void await_stage() { shared_.full[ring_.slot()].wait(ring_.full_parity()); }

  __device__ void next_stage() {
    if (block_ > 0) shared_.release(ring_.previous_slot());
    ring_.advance();
  }

  Shared& shared_;
  const Params& params_;
  StageRing ring_;
  const int warp_;  // among the consumers
  int block_ = 0;
};

}  // namespace moefuse::cuda::sm90
