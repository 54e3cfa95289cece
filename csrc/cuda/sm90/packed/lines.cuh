// A warp turns 32 lines of 64 codes into 16-bit weights, within the half of a slab that the codes have landed in. Each
// thread knows the scales of its own `line`. `midway()` is called once, part of the way through.
#pragma once

#include "cuda/decoders.cuh"
#include "cuda/sm90/load_tiles.cuh"

namespace moefuse::cuda::sm90 {

__device__ __forceinline__ void put(uint4& place, uint4 weights) {
  place = weights;
  __syncwarp();  // Otherwise ptxas starts on all of a line's chunks at once, and spills.
}

// `scale_of(run)` is asked for each run of 16 weights that starts a block of 2^block_shift.
template <class Decoder, class ScaleOf, class Midway>
__device__ __forceinline__ void decode_nibbles(Decoder decoder, const Codebook& book, Slab& slab, unsigned line,
                                               int block_shift, ScaleOf scale_of, Midway midway) {
  const uint4* codes = reinterpret_cast<const uint4*>(codes_in(slab, 4)) + 2 * line;
  const uint4 chunks[] = {codes[line / 4 % 2], codes[line / 4 % 2 ^ 1]};  // TMA's swizzle for lines of 32 bytes
  __syncwarp();
  const unsigned first = Slab::index(line, 0);
#pragma unroll
  for (int i = 0; i < kLineChunks; ++i) {
    if (i == 0 || (i % 2 == 0 && block_shift <= (i == 4 ? 5 : 4))) decoder.set(book, 0, scale_of(i / 2));
    put(slab.chunks[first ^ i], decoder(&chunks[0].x + i));
    if (i == 2) midway();
  }
}

// A line's halves have a scale each. There are no registers for a whole line of bytes, so two lanes share one, and the
// 16 lines go first whose weights overwrite no codes.
template <class Decoder, class Midway>
__device__ __forceinline__ void decode_bytes(Decoder decoder, const Codebook& book, Slab& slab, unsigned line,
                                             float2 scales, Midway midway) {
  const unsigned half = line / 16 % 2;
#pragma unroll 1
  for (unsigned turn = 0; turn < 2; ++turn) {
    const unsigned shared_line = (line & ~16u) | (turn ^ line / kWarp) * 16;
    const float2 its_scales = from_lane(scales, shared_line % kWarp);
    decoder.set(book, 128, half ? its_scales.y : its_scales.x);
    const uint4* codes = reinterpret_cast<const uint4*>(codes_in(slab, 8)) + 4 * shared_line;
    const unsigned first = 2 * half ^ shared_line / 2 % 4;  // TMA's swizzle for lines of 64 bytes
    const uint4 chunks[] = {codes[first], codes[first ^ 1]};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLineChunks / 2; ++i) put(slab.at(shared_line, 4 * half + i), decoder(&chunks[0].x + 2 * i));
    if (turn == 0) midway();
  }
}

}  // namespace moefuse::cuda::sm90
