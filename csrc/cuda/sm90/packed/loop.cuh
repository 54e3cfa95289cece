// The main loop for packed weights. While the tensor cores work on one block, the consumers decode the next in place, a
// line to each thread. From there on it is the 16-bit loop, so forward, dgrad, LoRA and all epilogues are as for floats.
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
        line_scale_bytes(std::max(kSlab >> column_shift, 1) * size_of(w.scale_type)) {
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
    block_ = -1;  // The first turn only decodes.
    if (decodes(tile, 0)) fetch_scales(tile, 0);
  }

  template <class Sums>
  __device__ __forceinline__ void multiply_until(Sums& accumulator, const Tile& tile, int end) {
#pragma unroll 1
    for (; block_ < end; ++block_) {
      if (block_ >= 0) {
        shared_.decoded[ring_.slot()].wait(ring_.full_parity());
        with_slabs(accumulator, tile, [&](auto slabs) { multiply<T, kA, kB, decltype(slabs)::value>(accumulator); });
        next_stage();
      }
      if (block_ + 1 == tile.blocks) continue;
      await_stage();
      if (decodes(tile, block_ + 1)) decode(tile, block_ + 1);
      fence_for_wgmma();
      __syncwarp();
      if (lane_index() == 0) shared_.decoded[ring_.slot()].arrive();
      if (decodes(tile, block_ + 2)) fetch_scales(tile, block_ + 2);
    }
  }

 private:
  __device__ int slab() const { return warp_ / 2; }
  __device__ unsigned line() const { return settled(threadIdx.x) % kSlab; }
  __device__ bool decodes(const Tile& tile, int block) const { return slab() < tile.slabs && block < params_.own_blocks(tile); }

  // The row of the weights that this thread's line is part of, and its first column.
  __device__ int2 place_of(const Tile& tile, int block) const {
    const int across = params_.product.columns.stored(tile.column0 + slab() * kSlab), along = block * kBlockDepth;
    return kB == Major::kDepth ? int2{across + int(line()), along} : int2{along + int(line()), across};
  }

  // A row past the last gets scales that make finite weights of the zeros which TMA has put for its codes.
  __device__ __forceinline__ void fetch_scales(const Tile& tile, int block) {
    const PackedMatrices& w = decoding_.w;
    const auto [row, column] = place_of(tile, block);
    scale_words_ = {};
    if (row >= w.rows) return;
    const int part = w.part_of(tile.group, row), in_part = row >= w.part_rows ? row - w.part_rows : row;
    const int64_t index = int64_t{part * w.blocks_down + (in_part >> decoding_.row_shift)} * w.blocks_across + (column >> decoding_.column_shift);
    const uint8_t* first = static_cast<const uint8_t*>(w.scales) + index * size_of(w.scale_type);
    switch (decoding_.line_scale_bytes) {
      case 1: scale_words_.x = *first; break;
      case 2: scale_words_.x = *reinterpret_cast<const uint16_t*>(first); break;
      case 4: scale_words_.x = *reinterpret_cast<const uint32_t*>(first); break;
      default: scale_words_ = *reinterpret_cast<const uint2*>(first);
    }
  }

  __device__ __forceinline__ void decode(const Tile& tile, int block) {
    const PackedMatrices& w = decoding_.w;
    Slab& b = shared_.stage(ring_).b[slab()];
    const float outer = w.outer_of(tile.group, place_of(tile, block).x);
    const auto starts_block = [&](int run) { return decoding_.column_shift <= (run == 2 ? 5 : 4); };
    const auto scale_of = [&](int run) {
      const int first_bit = (16 * run >> decoding_.column_shift) * 8 * size_of(w.scale_type);
      return decode_scale(w.scale_type, bit_cast<uint64_t>(scale_words_) >> first_bit) * outer;
    };
    if (w.bits == 4) {
      decode_nibbles<T>(b, line(), w.codebook, starts_block, scale_of);
    } else if (w.element == Element::kE4m3) {
      decode_bytes<T, Element::kE4m3>(b, line(), starts_block, scale_of);
    } else {
      decode_bytes<T, Element::kInt8>(b, line(), starts_block, scale_of);
    }
  }

  const Decoding& decoding_;
  uint2 scale_words_ = {};  // of the line that is decoded next
};

}  // namespace moefuse::cuda::sm90
