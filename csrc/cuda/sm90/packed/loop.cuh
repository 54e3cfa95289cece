// The main loop for packed weights. While the tensor cores work on one block, the consumers decode the next in place, a
// line to each thread. From there on it is the 16-bit loop, so forward, dgrad, LoRA and all epilogues are as for
// floats.
#pragma once

#include "cuda/sm90/packed/line.cuh"
#include "cuda/sm90/walk.cuh"

namespace moefuse::cuda::sm90 {

struct Decoding {
  PackedMatrices w;  // with the usual zero taken off its codebook
  int row_shift, column_shift;
  int line_scale_bytes;  // at most 8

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

  __device__ __forceinline__ void start(const Tile& tile) {
    block_ = -2;  // The first turn only fetches scales, and the second decodes too.
  }

  template <class Sums>
  __device__ __forceinline__ void multiply_until(Sums& accumulator, const Tile& tile, int end) {
#pragma unroll 1
    for (; block_ < end; ++block_) {
      const uint2 scales = {scale_words_.x >> (has_two_words() ? 0 : scale_words_.y), scale_words_.y};
      if (decodes(tile, block_ + 2)) fetch_scales(tile, block_ + 2);
      if (block_ >= 0) {
        shared_.decoded[ring_.slot()].wait(ring_.full_parity());
        with_slabs(accumulator, tile,
                   [&](auto slabs) MOEFUSE_INLINED { multiply<T, kA, kB, decltype(slabs)::value>(accumulator); });
        next_stage();
      }
      if (!within(block_ + 1, tile.blocks)) continue;
      await_stage();
      if (decodes(tile, block_ + 1)) decode(tile, block_ + 1, scales);
      fence_for_wgmma();
      __syncwarp();
      if (lane_index() == 0) shared_.decoded[ring_.slot()].arrive();
    }
  }

 private:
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

  __device__ __forceinline__ void decode(const Tile& tile, int block, uint2 scales) {
    const PackedMatrices& w = decoding_.w;
    Slab& b = shared_.stage(ring_).b[slab()];
    const float outer = w.outer_of(tile.group, place_of(tile, block).x);
    const auto starts_block = [&](int run) { return decoding_.column_shift <= (run == 2 ? 5 : 4); };
    const auto scale_of = [&](int run) {
      const int first_bit = (16 * run >> decoding_.column_shift) * 8 * w.scale_type.bytes;
      return w.scale_type.decode(bit_cast<uint64_t>(scales) >> first_bit) * outer;
    };
    if (w.bits == 4) {
      // An index that only seems to change keeps ptxas from holding the 16 values in registers throughout.
      decode_nibbles<T>(b, line(), (&w.codebook)[settled(block) >> 31], starts_block, scale_of);
    } else if (w.element == Element::kE4m3) {
      decode_bytes<T, Element::kE4m3>(b, line(), {scale_of(0), scale_of(2)});
    } else {
      decode_bytes<T, Element::kInt8>(b, line(), {scale_of(0), scale_of(2)});
    }
  }

  const Decoding& decoding_;
  uint2 scale_words_ = {};  // On their way, for the line after next: two words, or one and the bit where they start.
};

}  // namespace moefuse::cuda::sm90
