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
    const int middle = round_up(w_.line_bytes() / 2, kStepBytes);
    begin_ = half * middle, end_ = min(begin_ + middle, w_.line_bytes());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      starts_[i] = line(i) * w_.line_bytes();
      blocks_[i] = w_.blocks_of(tile.group, line(i));
    }
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) request(ring[i], begin_ + i * kStepBytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) outers_[i] = w_.outer_of(tile.group, line(i));
  }

  template <class Decoder>
  __device__ __forceinline__ void multiply(Sums& sums) {
    constexpr int kEighths = kLaneBytes / Decoder::kBits;  // runs of eight weights in a lane's bytes
    unsigned rows[kBatches];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      // Rows that the tile lacks give sums that nobody reads.
      const int row = min(tile_.row0 + batch * kBatch + lane_index() / 4, tile_.row_end - 1);
      rows[batch] = max(gathered(product_.gather, row), 0);
    }
    const auto inputs_at = [&](int batch, int first) {
      return reinterpret_cast<const uint4*>(static_cast<const T*>(product_.a.data) +
                                            rows[batch] * product_.a.outer_stride +
                                            byte_in(first) * (8 / Decoder::kBits));
    };
    uint4 inputs[kEighths];  // of the first batch, a step ahead
#pragma unroll
    for (int eighth = 0; eighth < kEighths; ++eighth) inputs[eighth] = inputs_at(0, begin_)[eighth];

#pragma unroll 1
    for (int first = begin_, stage = 0, spent = kStages - 1; first < end_;
         first += kStepBytes, spent = stage, stage = stage + 1 < kStages ? stage + 1 : 0) {
      request(ring_[spent], first + (kStages - 1) * kStepBytes);
      wait_for_copies<kStages - 1>();
      const Stage& step = ring_[stage];
      const uint4 codes[] = {step.codes[0][lane_index()], step.codes[1][lane_index()]};
      const uint4* const later_inputs = inputs_at(0, first + kStepBytes);
      Decoder decoders[2];
#pragma unroll
      for (int eighth = 0; eighth < kEighths; ++eighth) {
        if (eighth == 0 || (eighth == 2 && !Decoder::kIsMxfp4 && params_.column_shift == 4))
          set_up(decoders[0], step, 0, first, eighth / 2), set_up(decoders[1], step, 1, first, eighth / 2);
        const uint4 upper = decoders[0](&codes[0].x + eighth * Decoder::kBits / 4);
        const uint4 lower = decoders[1](&codes[1].x + eighth * Decoder::kBits / 4);
        add(sums[0], upper, lower, inputs[eighth]);
        inputs[eighth] = later_inputs[eighth];
        if (tile_.has_rows_from(kBatch)) add(sums[1], upper, lower, inputs_at(1, first)[eighth]);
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

  // This lane's first byte of a step. Past the end of a line its last bytes come again, with a scale of zero.
  __device__ unsigned byte_in(int first) const {
    return min(first + lane_index() % 4 * kLaneBytes, w_.line_bytes() - kLaneBytes);
  }

  __device__ unsigned block_at(int i, int first) const {
    return blocks_[i] + (byte_in(first) << (w_.bits == 4) >> params_.column_shift);
  }

  __device__ __forceinline__ void request(Stage& stage, int first) const {
    if (first < end_) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_chunk(shared_address(&stage.codes[i][lane_index()]),
                   w_.line(tile_.group, 0) + (starts_[i] + byte_in(first)), true);
        copy_chunk_if(true, shared_address(&stage.scales[i][lane_index()]),
                      static_cast<const uint32_t*>(w_.scales) + block_at(i, first) * w_.scale_type.bytes / 4);
      }
    }
    commit_copies();
  }

  // For the lane's first block of line i in this step, or the one `later`.
  template <class Decoder>
  __device__ __forceinline__ void set_up(Decoder& decoder, const Stage& step, int i, int first, int later) const {
    constexpr ScaleType kMxfp4Scales = kE8m0Scales;
    const ScaleType& type = Decoder::kIsMxfp4 ? kMxfp4Scales : w_.scale_type;
    const unsigned block = block_at(i, first) + later;
    float scale = type.decode(step.scales[i][lane_index()] >> block * type.bytes % 4 * 8);
    if constexpr (!Decoder::kIsMxfp4) scale *= outers_[i];
    decoder.set((&w_.codebook)[settled(first) >> 31], Decoder::kIsMxfp4 ? 0 : w_.zero_of(block),
                first + lane_index() % 4 * kLaneBytes < end_ ? scale : 0);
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
  int begin_, end_;                 // in bytes of a line
  unsigned starts_[2], blocks_[2];  // of the lines: in their matrix, and among the scales
  float outers_[2];
};

}  // namespace moefuse::cuda::portable::thin
