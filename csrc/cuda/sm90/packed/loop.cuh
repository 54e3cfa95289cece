// The main loop for packed weights. The consumers decode each block in place, a line of 64 codes to a thread. From
// there on it is the 16-bit loop, so forward, dgrad, LoRA and all epilogues are as for floats.
//
// One warpgroup decodes while the other multiplies. If the cluster shares B, each decodes only every other block, for
// both CTAs. Otherwise the second is a block further ahead than the first.
#pragma once

#include "cuda/sm90/packed/lines.cuh"
#include "cuda/sm90/walk.cuh"

namespace moefuse::cuda::sm90 {

struct Decoding {
  PackedMatrices w;  // centred
  int row_shift, column_shift;
  bool has_two_words;               // of scales for each line; otherwise they lie within one
  unsigned row_bytes, group_bytes;  // of the scales of a row of blocks, and of a matrix
  unsigned gap;                     // the rows that would fill the first part's last block

  explicit Decoding(const PackedMatrices& matrices)
      : w(matrices.centred()),
        row_shift(w.row_shift()),
        column_shift(w.column_shift()),
        has_two_words((kSlab >> column_shift) * w.scale_type.bytes == 8),
        row_bytes(w.blocks_across * w.scale_type.bytes),
        group_bytes(w.parts * w.blocks_down * row_bytes),
        gap((unsigned(w.blocks_down) << row_shift) - w.part_rows) {}

  // Each gives its term of a scale's offset in bytes. A row past the last takes that one's scales.
  __device__ unsigned of_row(int row) const {
    row = min(row, w.rows - 1);
    return ((row + (row >= w.part_rows ? gap : 0)) >> row_shift) * row_bytes;
  }
  __device__ unsigned of_column(unsigned column) const { return (column >> column_shift) * w.scale_type.bytes; }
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
    block_ = tile.blocks > 0 ? -lead(tile) : 0;  // The first turns only decode.
    const int across = min(first_column(tile), params_.product.columns.count - kSlab * (kB == Major::kOuter));
    first_scale_ = tile.group * decoding_.group_bytes +
                   (kB == Major::kDepth ? decoding_.of_row(across + line()) : decoding_.of_column(across));
    if (tile.blocks > 0) fetch_scales(tile, !decodes(tile, warp_ / 4, 0));
  }

  // Beside wgmma every branch and every dependent instruction is slow, so the loop chooses as little as it can.
  template <class Sums>
  __device__ __forceinline__ void multiply_until(Sums& accumulator, const Tile& tile, int end) {
    with_decoder<T>(decoding_.w, [&](auto decoder) MOEFUSE_INLINED {
      const int decoded_blocks = slab() < tile.slabs ? params_.own_blocks(tile) : 0;
#pragma unroll 1
      for (; block_ < end; ++block_) {
        if (block_ >= 0) {
          shared_.decoded[ring_.slot()].wait(ring_.full_parity());
          with_slabs(accumulator, tile,
                     [&](auto slabs) MOEFUSE_INLINED { multiply<T, kA, kB, decltype(slabs)::value>(accumulator); });
          release();
          ring_.advance();
          holds_ = true;
        }
        const int next = block_ + lead(tile);
        if (next >= tile.blocks || !decodes(tile, warp_ / 4, next)) continue;
        const StageRing ahead = ring_.ahead(min(next, lead(tile) - 1));
        Slab& b = shared_.stage(ahead).b[slab()];
        shared_.full[ahead.slot()].wait(ahead.full_parity());
        if (next < decoded_blocks)
          decode(decoder, b, tile, next, [&]() MOEFUSE_INLINED {
            // The block has been multiplied by now. Its stage's next load would be late if that waited for this warp.
            cute::warpgroup_wait<0>();
            release();
          });
        fence_for_wgmma();
        __syncwarp();
        if (elect_one()) {
          Barrier& decoded = shared_.decoded[ahead.slot()];
          if (tile.shares_b)
            send_to_peer(&b.at(warp_ % 2 * kWarp, 0), next < decoded_blocks ? sizeof(Slab) / 2 : 0, decoded);
          decoded.arrive();
        }
        __syncwarp();
        fetch_scales(tile, next + 1 + tile.shares_b);
      }
    });
  }

  template <class Sums>
  __device__ void finish(Sums&, const Tile&) {
    release();
  }

 private:
  __device__ __forceinline__ void release() {
    if (holds_) shared_.release(ring_.previous_slot());
    holds_ = false;
  }

  // By how many blocks this warp's decoding is ahead of its multiplying.
  __device__ int lead(const Tile& tile) const { return 1 + (warp_ / 4 | tile.shares_b); }
  __device__ int slab() const { return warp_ / 2; }
  __device__ unsigned line() const { return fresh_thread_index() % kSlab; }
  __device__ int first_column(const Tile& tile) const {
    return params_.product.columns.stored(tile.column0 + slab() * kSlab);
  }

  // In bytes. Lines that do not exist get scales too, which make finite weights of the zeros that TMA has put there.
  __device__ unsigned scales_at(int block) const {
    const int depth = block * kBlockDepth;
    return first_scale_ + (kB == Major::kDepth ? decoding_.of_column(depth) : decoding_.of_row(depth + line()));
  }

  // Whole words, since loads of different sizes into one register would wait for each other.
  __device__ const uint32_t* word_at(unsigned byte) const {
    return static_cast<const uint32_t*>(decoding_.w.scales) + byte / 4;
  }

  __device__ __forceinline__ void fetch_scales(const Tile& tile, int block) {
    first_word_ = *word_at(scales_at(min(block, params_.own_blocks(tile) - 1)));
  }

  // The whole warp calls this. A line is four runs of 16 weights, of which any may start a block.
  template <class Decoder, class Midway>
  __device__ __forceinline__ void decode(Decoder decoder, Slab& b, const Tile& tile, int block, Midway midway) {
    const PackedMatrices& w = decoding_.w;
    const int shift = decoding_.column_shift;
    float outer = 1;
    if constexpr (!Decoder::kIsMxfp4) {
      if (w.outer)
        outer = w.outer_of(tile.group, line() + (kB == Major::kDepth ? first_column(tile) : block * kBlockDepth));
    }
    const unsigned byte = scales_at(block);
    const uint2 scales = {first_word_ >> byte % 4 * 8,
                          !Decoder::kIsMxfp4 && decoding_.has_two_words ? word_at(byte)[1] : 0};
    const auto scale_of = [&](int run) {
      constexpr ScaleType kMxfp4Scales = kE8m0Scales;
      if constexpr (Decoder::kIsMxfp4) return kMxfp4Scales.decode(scales.x >> 4 * run);
      const int first_bit = (16 * run >> shift) * 8 * w.scale_type.bytes;
      return w.scale_type.decode(bit_cast<uint64_t>(scales) >> first_bit) * outer;
    };
    if constexpr (Decoder::kBits == 8) {
      decode_bytes(decoder, w.codebook, b, line(), {scale_of(0), scale_of(2)}, midway);
    } else {
      // An index that only seems to change keeps ptxas from holding the 16 values in registers throughout.
      decode_nibbles(decoder, (&w.codebook)[settled(block) >> 31], b, line(), Decoder::kIsMxfp4 ? 5 : shift, scale_of,
                     midway);
    }
  }

  const Decoding& decoding_;
  bool holds_ = false;        // whether it has yet to release the stage before the current one
  unsigned first_scale_ = 0;  // the terms of its offset that do not change along the depth
  uint32_t first_word_ = 0;   // of the next line's scales, on its way
};

}  // namespace moefuse::cuda::sm90
