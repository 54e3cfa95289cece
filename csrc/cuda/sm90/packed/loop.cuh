// The main loop for packed weights. The consumers decode each block in place, a line of 64 codes to a thread. From
// there on it is the 16-bit loop, so forward, dgrad, LoRA and all epilogues are as for floats.
//
// The two warpgroups play ping-pong: one decodes while the other has the tensor cores.
#pragma once

#include "common/overrides.h"
#include "cuda/sm90/packed/lines.cuh"
#include "cuda/sm90/walk.cuh"

namespace moefuse::cuda::sm90 {

struct Decoding {
  PackedMatrices w;  // with the usual zero taken off its codebook
  int row_shift, column_shift;
  int line_scale_bytes;  // at most 8
  int stagger = !(overrides().lab & 1), synchronous = !(overrides().lab & 2);

  explicit Decoding(const PackedMatrices& matrices)
      : w(matrices),
        row_shift(w.row_shift()),
        column_shift(w.column_shift()),
        line_scale_bytes(std::max(kSlab >> column_shift, 1) * w.scale_type.bytes) {
    for (float& value : w.codebook.value) value -= w.usual_zero;
  }
};

// A line of B is always part of one of the weights' rows: B is K-major in forward, and N-major in dgrad.
template <class Input, Major kMajorB>
class PackedLoop : public Walk {
 public:
  using T = Input;
  using Arguments = Decoding;
  static constexpr Feed kFeed = Feed::kPacked;
  static constexpr Major kA = Major::kDepth, kB = kMajorB;

  __device__ PackedLoop(Shared& shared, const Params& params, const Decoding& decoding, int warp)
      : Walk(shared, params, warp), decoding_(decoding) {}

  __device__ __forceinline__ void start(const Tile&) {
    block_ = -1 - lead();  // The first turn only fetches scales, and the next ones decode too.
  }

  template <class Sums>
  __device__ __forceinline__ void multiply_until(Sums& accumulator, const Tile& tile, int end) {
#pragma unroll 1
    for (; block_ < end; ++block_) {
      const int next = block_ + lead();
      const uint2 scales = {scale_words_.x >> (has_two_words() ? 0 : scale_words_.y), scale_words_.y};
      if (decodes(tile, next + 1)) fetch_scales(tile, next + 1);
      if (block_ >= 0) {
        shared_.decoded[ring_.slot()].wait(ring_.full_parity());
        with_slabs(accumulator, tile,
                   [&](auto slabs) MOEFUSE_INLINED { multiply<T, kA, kB, decltype(slabs)::value>(accumulator); });
        if (decoding_.synchronous) {
          accumulator.wait();
          shared_.release(ring_.slot());
          ring_.advance();
        } else {
          next_stage();
        }
      }
      if (!within(next, tile.blocks)) continue;
      const StageRing ahead = ring_.ahead(min(next, lead() - 1));
      shared_.full[ahead.slot()].wait(ahead.full_parity());
      if (decodes(tile, next)) decode(shared_.stage(ahead).b[slab()], tile, next, scales);
      fence_for_wgmma();
      __syncwarp();
      if (lane_index() == 0) shared_.decoded[ahead.slot()].arrive();
    }
  }

  template <class Sums>
  __device__ void finish(Sums& accumulator, const Tile& tile) {
    if (!decoding_.synchronous) Walk::finish(accumulator, tile);
  }

 private:
  // By how many blocks this warp's decoding is ahead of its multiplying.
  __device__ int lead() const { return 1 + (warp_ / 4 & decoding_.stagger); }
  __device__ int slab() const { return warp_ / 2; }
  __device__ bool has_two_words() const { return decoding_.line_scale_bytes == 8; }
  __device__ unsigned line() const { return settled(threadIdx.x) % kSlab; }
  __device__ bool decodes(const Tile& tile, int block) const {
    return slab() < tile.slabs && block < params_.own_blocks(tile);
  }

  // The row of the weights that this thread's line is part of, and its first column.
  __device__ int2 place_of(const Tile& tile, int block) const {
    const int across = params_.product.columns.stored(tile.column0 + slab() * kSlab), along = block * kBlockDepth;
    return kB == Major::kDepth ? int2{across + int(line()), along} : int2{along + int(line()), across};
  }

  // A row past the last takes that one's scales, which make finite weights of the zeros that TMA has put for its codes.
  // It loads whole words, since loads of different sizes into one register would wait for each other.
  __device__ __forceinline__ void fetch_scales(const Tile& tile, int block) {
    const PackedMatrices& w = decoding_.w;
    const int2 place = place_of(tile, block);
    const int row = min(place.x, w.rows - 1), in_part = row >= w.part_rows ? row - w.part_rows : row;
    const unsigned down = w.part_of(tile.group, row) * w.blocks_down + (in_part >> decoding_.row_shift);
    const unsigned byte = (down * w.blocks_across + (place.y >> decoding_.column_shift)) * w.scale_type.bytes;
    const uint32_t* first = static_cast<const uint32_t*>(w.scales) + byte / 4;
    scale_words_.x = first[0];
    scale_words_.y = has_two_words() ? first[1] : byte % 4 * 8;
  }

  // The whole warp calls this. A line is four runs of 16 weights, of which any may start a block.
  __device__ __forceinline__ void decode(Slab& b, const Tile& tile, int block, uint2 scales) {
    const PackedMatrices& w = decoding_.w;
    const float outer = w.outer_of(tile.group, place_of(tile, block).x);
    with_decoder<T>(w, [&](auto decoder) {
      using Decoder = decltype(decoder);
      const auto scale_of = [&](int run) {
        constexpr ScaleType kMxfp4Scales = kE8m0Scales;
        if constexpr (Decoder::kIsMxfp4) return kMxfp4Scales.decode(scales.x >> 4 * run);
        const int first_bit = (16 * run >> decoding_.column_shift) * 8 * w.scale_type.bytes;
        return w.scale_type.decode(bit_cast<uint64_t>(scales) >> first_bit) * outer;
      };
      if constexpr (Decoder::kBits == 8) {
        decode_bytes(decoder, w.codebook, b, line(), {scale_of(0), scale_of(2)});
      } else {
        // An index that only seems to change keeps ptxas from holding the 16 values in registers throughout.
        decode_nibbles(decoder, (&w.codebook)[settled(block) >> 31], b, line(),
                       Decoder::kIsMxfp4 ? 5 : decoding_.column_shift, scale_of);
      }
    });
  }

  const Decoding& decoding_;
  uint2 scale_words_ = {};  // On their way, for the line after next: two words, or one and the bit where they start.
};

}  // namespace moefuse::cuda::sm90
