// One warp multiplies a segment of 512 bytes of eight lines of packed weights by one row, from registers.
//
// A lane has 16 neighbouring bytes of each line, and the same depths of the row, so all loads are contiguous and no
// input is shared. To the tensor cores each four lanes are a row of weights and a column of inputs of their own, whose
// product lies on the result's diagonal.
#pragma once

#include "cuda/decoders.cuh"
#include "cuda/few_tokens/layer.h"
#include "cuda/mma.cuh"

namespace moefuse::cuda::few_tokens {

constexpr int kLines = 8, kLaneBytes = 16, kSegmentBytes = kWarp * kLaneBytes;

// Line i is column `first + i * step` of the product, and line i + 4 is `gap` columns further.
struct Lines {
  int first, step, gap;

  __device__ int further(int line) const { return line % 4 * step + line / 4 * gap; }
};

// A warp's terms of the lines' sums, in shared memory: one for each four lanes, which the one `on_diagonal` looks
// after.
using Terms = float[kLines][kWarp / 4];
__device__ __forceinline__ bool on_diagonal() { return lane_index() % 4 == lane_index() / 8; }

template <class T, class Decoder>
class Segment {
  static constexpr int kBits = Decoder::kBits,
                       kEighths = kLaneBytes / kBits;  // runs of eight weights in a lane's bytes

 public:
  // Starts to load the weights. A lane past the end of the lines takes their last bytes again, and inputs of zero.
  __device__ __forceinline__ Segment(const FewTokens::Projection& projection, Lines lines, int expert, int segment)
      : w_(projection.codes), shift_(Decoder::kIsMxfp4 ? 5 : projection.column_shift) {
    const int own = segment * kSegmentBytes + fresh_thread_index() % kWarp * kLaneBytes,
              byte = min(own, w_.line_bytes - kLaneBytes);
    exists_ = own == byte, depth_ = byte * (8 / kBits);
    const uint8_t* first = w_.line(expert, lines.first) + byte;
#pragma unroll
    for (int i = 0; i < kLines; ++i)
      codes_[i] = __ldcs(reinterpret_cast<const uint4*>(first + unsigned(lines.further(i) * w_.line_bytes)));

    // Lane i looks up what line i needs.
    const int line = lines.first + lines.further(fresh_thread_index() % kLines);
    const unsigned blocks = w_.blocks_of(expert, line);
    if constexpr (!Decoder::kIsMxfp4) outer_ = w_.outer_of(expert, line), own_blocks_ = blocks;
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const unsigned block = from_lane(blocks, i) + (depth_ >> shift_);
      scales_[i] = Decoder::kIsMxfp4 ? static_cast<const uint8_t*>(w_.scales)[block]
                                     : static_cast<const uint32_t*>(w_.scales)[block * w_.scale_type.bytes / 4];
    }
  }

  __device__ __forceinline__ void add_to(Terms& terms, const T* row, float factor) const {
    uint4 inputs[kEighths] = {};
#pragma unroll
    for (int eighth = 0; eighth < kEighths; ++eighth) {
      if (exists_) inputs[eighth] = bit_cast<uint4>(load<T, 8>(row, depth_ + 8 * eighth));
    }
    if constexpr (Decoder::kIsMxfp4) {
      uint32_t greatest = 0;
#pragma unroll
      for (const uint32_t exponent : scales_) greatest = max(greatest, exponent);
      if (__all_sync(kAllLanes, greatest <= SmallMxfp4Decoder::kGreatestExponent))
        return multiply<SmallMxfp4Decoder>(terms, inputs, factor);
    }
    multiply<Decoder>(terms, inputs, factor);
  }

 private:
  template <class Chosen>
  __device__ __forceinline__ void multiply(Terms& terms, const uint4 (&inputs)[kEighths], float factor) const {
#pragma unroll
    for (int top = 0; top < kLines / 2; ++top) {
      const int bottom = top + kLines / 2;
      Chosen decoders[2];
      float sums[4] = {};
#pragma unroll
      for (int eighth = 0; eighth < kEighths; ++eighth) {
        if (eighth == 0 || (eighth == 2 && shift_ == 4))
          set_up(decoders[0], top, eighth / 2), set_up(decoders[1], bottom, eighth / 2);
        const uint4 upper = decoders[0](&codes_[top].x + eighth * kBits / 4);
        const uint4 lower = decoders[1](&codes_[bottom].x + eighth * kBits / 4);
        multiply_add<T>(sums, {upper.x, lower.x, upper.y, lower.y}, inputs[eighth].x, inputs[eighth].y);
        multiply_add<T>(sums, {upper.z, lower.z, upper.w, lower.w}, inputs[eighth].z, inputs[eighth].w);
      }
      const bool is_odd = lane_index() / 4 % 2;
      if (on_diagonal()) {
        terms[top][lane_index() / 4] += factor * (is_odd ? sums[1] : sums[0]);
        terms[bottom][lane_index() / 4] += factor * (is_odd ? sums[3] : sums[2]);
      }
      __syncwarp();  // Otherwise ptxas starts on all lines at once, and spills.
    }
  }

  __device__ __forceinline__ void set_up(SmallMxfp4Decoder& decoder, int line, int) const {
    decoder.set(scales_[line]);
  }

  // For the lane's first block of the line, or the one `later`. Their scales are in one word.
  __device__ __forceinline__ void set_up(Decoder& decoder, int line, int later) const {
    if constexpr (Decoder::kIsMxfp4) {
      constexpr ScaleType kScales = kE8m0Scales;
      decoder.set(w_.codebook, 0, kScales.decode(scales_[line]));
    } else {
      const unsigned byte = (from_lane(own_blocks_, line) + (depth_ >> shift_) + later) * w_.scale_type.bytes;
      decoder.set(w_.codebook, kBits == 8 ? w_.usual_zero : 0,
                  w_.scale_type.decode(scales_[line] >> byte % 4 * 8) * from_lane(outer_, line));
    }
  }

  const PackedMatrices& w_;
  const int shift_;
  bool exists_;
  unsigned depth_, own_blocks_;
  float outer_;
  uint4 codes_[kLines];
  uint32_t scales_[kLines];
};

}  // namespace moefuse::cuda::few_tokens
