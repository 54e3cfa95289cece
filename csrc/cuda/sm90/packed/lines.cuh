// Lines of 64 codes, which a thread turns into a line of a slab. A line is always part of one of the weights' rows: B
// is K-major in forward, and N-major in dgrad.
#pragma once

#include "cuda/decoders.cuh"
#include "cuda/sm90/load_tiles.cuh"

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

// A line's scales, as they come from memory.
struct LineScales {
  uint2 words;
  unsigned byte;  // their offset
  float outer;
};

// Finds the scales of a thread's line of one slab, in each of a tile's blocks. Lines that do not exist get scales too,
// which make finite weights of the zeros that TMA has put there.
template <Major kB>
class ScaleFinder {
 public:
  __device__ ScaleFinder(const Decoding& decoding, const Columns& columns, const Tile& tile, int slab, unsigned line) {
    const int across = min(columns.stored(tile.column0 + slab * kSlab), columns.count - kSlab * (kB == Major::kOuter));
    row_ = line + (kB == Major::kDepth ? across : 0);
    first_ =
        tile.group * decoding.group_bytes + (kB == Major::kDepth ? decoding.of_row(row_) : decoding.of_column(across));
  }

  // Whole words, since loads of different sizes into one register would wait for each other.
  template <class Decoder>
  __device__ __forceinline__ LineScales fetch(const Decoding& decoding, int group, int block) const {
    const int depth = block * kBlockDepth, row = row_ + (kB == Major::kDepth ? 0 : depth);
    const unsigned byte = first_ + (kB == Major::kDepth ? decoding.of_column(depth) : decoding.of_row(row));
    const uint32_t* word = static_cast<const uint32_t*>(decoding.w.scales) + byte / 4;
    if constexpr (Decoder::kIsMxfp4) return {{word[0], 0}, byte, 1};
    return {{word[0], decoding.has_two_words ? word[1] : 0}, byte, decoding.w.outer_of(group, row)};
  }

 private:
  int row_;         // of the weights, in the first block
  unsigned first_;  // the terms of the offset that do not change along the depth
};

// A warp decodes 32 lines, within the half of the slab that their codes have landed in. `meanwhile()` runs while those
// are read.
template <class Decoder, class Meanwhile>
__device__ __forceinline__ void decode_line(const Decoding& decoding, Slab& slab, unsigned line, LineScales scales,
                                            Meanwhile meanwhile) {
  constexpr int kBits = Decoder::kBits, kChunks = kBits / 2;
  const uint4* codes = slab.chunks + codes_offset(kBits) / sizeof(uint4) + kChunks * line;
  uint4 chunks[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) chunks[i] = codes[i ^ line * kChunks / kLineChunks % kChunks];  // TMA's swizzle
  scales.words.x >>= scales.byte % 4 * 8;
  meanwhile();
  __syncwarp();

  // `set(decoder, block)` readies it for one of the line's blocks of 2^shift weights.
  const auto write = [&](auto decoder, int shift, auto set) MOEFUSE_INLINED {
    const unsigned first = Slab::index(settled(line), 0);
#pragma unroll
    for (int i = 0; i < kLineChunks; ++i) {
      if (i == 0 || (i == 4 && shift <= 5) || (kBits == 4 && i % 4 == 2 && shift == 4))
        set(decoder, i * kChunk >> shift);
      slab.chunks[first ^ i] = decoder(&chunks[0].x + i * kBits / 4);
      if (kBits == 8 && i % 2) __syncwarp();  // Otherwise ptxas starts on all of the chunks at once, and spills.
    }
  };
  const PackedMatrices& w = decoding.w;
  if constexpr (Decoder::kIsMxfp4) {
    constexpr ScaleType kType = kE8m0Scales;
    const auto exponent = [&](int block) { return scales.words.x >> 8 * block & 0xff; };
    if (__all_sync(kAllLanes, max(exponent(0), exponent(1)) <= SmallMxfp4Decoder::kGreatestExponent))
      return write(SmallMxfp4Decoder{}, 5, [&](auto& decoder, int block) { decoder.set(exponent(block)); });
    write(Decoder{}, 5, [&](auto& decoder, int block) { decoder.set(w.codebook, 0, kType.decode(exponent(block))); });
  } else {
    write(Decoder{}, decoding.column_shift, [&](auto& decoder, int block) {
      const float scale = w.scale_type.decode(bit_cast<uint64_t>(scales.words) >> 8 * w.scale_type.bytes * block);
      decoder.set(w.codebook, kBits == 8 ? 128 : 0, scale * scales.outer);
    });
  }
}

}  // namespace moefuse::cuda::sm90
