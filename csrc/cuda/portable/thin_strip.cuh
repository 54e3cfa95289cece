// One warp of the thin GEMM multiplies 16 lines of packed weights by up to 16 rows, over half of the depth.
//
// The weights are the tensor cores' first operand. In each step a lane takes 16 neighbouring bytes of two lines, and
// the same depths of the rows: the order within a sum does not matter.
#pragma once

#include "cuda/decoders.cuh"
#include "cuda/mma.cuh"
#include "cuda/scheduler.cuh"

namespace moefuse::cuda::portable::thin {

constexpr int kRows = 16, kBatch = 8, kBatches = kRows / kBatch;  // A batch is the rows of one instruction.
constexpr int kLaneBytes = 16, kStepBytes = 4 * kLaneBytes;
constexpr int kStages = 6;

using Sums = float[kBatches][4];

// One step of a warp. Each lane reads only what it has copied, so there is no barrier.
struct Stage {
  uint4 codes[2][kWarp];
  uint32_t scales[2][kWarp];  // the whole word that they are in
};

struct Params {
  PackedProduct packed;
  Tiling tiling;
  int column_shift;
};

template <class T>
class Strip {
 public:
  // Starts on the weights. Lanes 4g to 4g + 3 have the tile's columns `column` and `column` + 8. `half` is 0 or 1.
  __device__ Strip(const Params& params, const Tile& tile, Stage (&ring)[kStages], int column, int half)
      : params_(params),
        w_(params.packed.w),
        product_(params.packed.product),
        tile_(tile),
        ring_(ring),
        column_(column) {
    const int middle = round_up(w_.line_bytes / 2, kStepBytes);
    begin_ = half * middle, end_ = min(begin_ + middle, w_.line_bytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lines_[i] = settled(w_.line(tile.group, line(i)));
      scales_[i] = settled(unsigned(w_.blocks_of(tile.group, line(i))) * w_.scale_type.bytes);
    }
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) request(ring[i], begin_ + i * kStepBytes + own_byte(), w_.bits);
  }

  // For the first kCount batches.
  template <class Decoder, int kCount>
  __device__ __forceinline__ void multiply(Sums& sums) {
    constexpr int kBits = Decoder::kBits, kEighths = kLaneBytes / kBits;  // runs of eight weights in a lane's bytes
    const uint8_t* rows[kCount];
#pragma unroll
    for (int batch = 0; batch < kCount; ++batch) {
      // Rows that the tile lacks give sums that nobody reads.
      const int row = min(tile_.row0 + batch * kBatch + lane_index() / 4, tile_.row_end - 1);
      rows[batch] = settled(advance<const uint8_t>(
          product_.a.data, max(gathered(product_.gather, row), 0) * product_.a.outer_stride * sizeof(T)));
    }
    const bool has_row = tile_.has_rows_from(lane_index() / 4);  // The others spare L1 their loads.
    // Past the end of a line its last inputs come again, and meet zeros.
    const auto inputs_at = [&](int batch, int byte) {
      return reinterpret_cast<const uint4*>(rows[batch] +
                                            unsigned(min(byte, w_.line_bytes - kLaneBytes)) * (16 / kBits));
    };
    int byte = begin_ + own_byte();
    uint4 inputs[kEighths] = {};  // of a single batch, a step ahead
#pragma unroll
    for (int eighth = 0; eighth < kEighths; ++eighth) {
      if (has_row) inputs[eighth] = inputs_at(0, byte)[eighth];
    }

#pragma unroll 1
    for (int left = end_ - begin_, stage = 0, spent = kStages - 1; left > 0; left -= kStepBytes, byte += kStepBytes) {
      request(ring_[spent], byte + (kStages - 1) * kStepBytes, kBits);
      wait_for_copies<kStages - 1>();
      const Stage& step = ring_[stage];
      spent = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
      const uint4 codes[] = {step.codes[0][lane_index()], step.codes[1][lane_index()]};
      Decoder decoders[2];
#pragma unroll
      for (int eighth = 0; eighth < kEighths; ++eighth) {
        if (eighth == 0 || (eighth == 2 && !Decoder::kIsMxfp4 && params_.column_shift == 4))
          set_up(decoders[0], step, 0, byte, eighth / 2), set_up(decoders[1], step, 1, byte, eighth / 2);
        const uint4 upper = decoders[0](&codes[0].x + eighth * kBits / 4);
        const uint4 lower = decoders[1](&codes[1].x + eighth * kBits / 4);
        if constexpr (kCount == 1) {
          add(sums[0], upper, lower, inputs[eighth]);
          if (has_row) inputs[eighth] = inputs_at(0, byte + kStepBytes)[eighth];
        } else {
#pragma unroll
          for (int batch = 0; batch < kCount; ++batch) add(sums[batch], upper, lower, inputs_at(batch, byte)[eighth]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_extensions(Sums& sums) const {
#pragma unroll 1
    for (const Extension& extension : product_.extensions) {
#pragma unroll 1
      for (int first = 0; first < extension.depth; first += 4 * 8) {
        const int depth = first + lane_index() % 4 * 8;
        const auto read = [&](const Operand& operand, int64_t start) {
          return depth < extension.depth ? bit_cast<uint4>(load<T, 8>(operand.data, start + depth)) : uint4{};
        };
        const auto weights = [&](int i) {
          return read(extension.b, tile_.group * extension.b.group_stride + line(i) * extension.b.outer_stride);
        };
#pragma unroll
        for (int batch = 0; batch < kBatches; ++batch) {
          const int row = min(tile_.row0 + batch * kBatch + lane_index() / 4, tile_.row_end - 1);
          add(sums[batch], weights(0), weights(1), read(extension.a, row * extension.a.outer_stride));
        }
      }
    }
  }

 private:
  // For a column past the last, whose sums are ignored, any will do.
  __device__ int line(int i) const {
    return min(product_.columns.stored(tile_.column0 + settled(column_) + 8 * i), w_.rows - 1);
  }

  static __device__ int own_byte() { return lane_index() % 4 * kLaneBytes; }

  // Among the line's blocks, that of the weight at this byte.
  __device__ unsigned block_at(unsigned byte, int bits) const { return byte << (bits == 4) >> params_.column_shift; }

  // Past the end, the codes and the scales are zeros.
  __device__ __forceinline__ void request(Stage& stage, int byte, int bits) const {
    const unsigned scale = block_at(byte, bits) * w_.scale_type.bytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy_chunk(shared_address(&stage.codes[i][lane_index()]), lines_[i] + unsigned(byte), byte < end_);
      copy_word(shared_address(&stage.scales[i][lane_index()]),
                static_cast<const uint32_t*>(w_.scales) + (scales_[i] + scale) / 4, byte < end_);
    }
    commit_copies();
  }

  // For the lane's first block of line i in this step, or the one `later`.
  template <class Decoder>
  __device__ __forceinline__ void set_up(Decoder& decoder, const Stage& step, int i, int byte, int later) const {
    const uint32_t word = step.scales[i][lane_index()];
    if constexpr (Decoder::kIsMxfp4) {
      constexpr ScaleType kScales = kE8m0Scales;
      decoder.set(w_.codebook, 0, kScales.decode(permute(word, 0, (scales_[i] + byte / kLaneBytes) % 4)));
    } else {
      const unsigned block = block_at(byte, Decoder::kBits) + later, scale = scales_[i] + block * w_.scale_type.bytes;
      const float zero = w_.zeros && byte < end_ ? w_.zeros[scale >> w_.scale_type.bytes / 2] : w_.usual_zero;
      const float outer = w_.outer ? w_.outer_of(tile_.group, line(i)) : 1;
      decoder.set((&w_.codebook)[settled(byte) >> 31], zero, w_.scale_type.decode(word >> scale % 4 * 8) * outer);
    }
  }

  // `upper` and `lower` are eight weights of each of the lane's lines.
  static __device__ __forceinline__ void add(float (&sums)[4], uint4 upper, uint4 lower, uint4 inputs) {
    multiply_add<T>(sums, {upper.x, lower.x, upper.y, lower.y}, inputs.x, inputs.y);
    multiply_add<T>(sums, {upper.z, lower.z, upper.w, lower.w}, inputs.z, inputs.w);
  }

  const Params& params_;
  const PackedMatrices& w_;
  const Product& product_;
  const Tile& tile_;
  Stage (&ring_)[kStages];
  const int column_;
  int begin_, end_;  // in bytes of a line
  const uint8_t* lines_[2];
  unsigned scales_[2];  // where the lines' scales start, in bytes
};

}  // namespace moefuse::cuda::portable::thin
