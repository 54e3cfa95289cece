// From weights as they are stored to wgmma's register operand.
//
// A warp has 32 of the tile's columns, as the 16 rows of two instructions, and lane 4g + t has rows g and g + 8 of
// each. Which column is which row is ours to choose, and is chosen so that decoding moves nothing between lanes. Each
// reader below has `load(stage)`, and then `decode(stage, step, position in the depth)` for each step.
#pragma once

#include "cuda/dequantize.cuh"
#include "cuda/sm90/quantized/pipeline.cuh"

namespace moefuse::cuda::sm90::quantized {

// Otherwise the compiler works out every loop's and every epilogue's addresses at the start, and keeps them in
// registers.
__device__ __forceinline__ unsigned fresh_thread() { return settled(threadIdx.x) % kWarpgroup; }
__device__ __forceinline__ int fresh_lane() { return fresh_thread() % kWarp; }

// [instruction][row g or g + 8, + 2 * (first or second half of the step's depth)]
struct Fragments {
  uint32_t word[2][4];
};

// The warp's column that a lane has in row g + 8 * `lower` of an instruction.
__device__ __forceinline__ int column_of(int bits, bool transposed, int instruction, int lower) {
  const int g = fresh_lane() / 4;
  return transposed  ? 16 * instruction + 8 * lower + g
         : bits == 8 ? 16 * instruction + 2 * g + lower
                     : 4 * g + 2 * instruction + lower;
}

// Two neighbouring columns' factors in a stage.
struct FactorPairs {
  float2 scales = {1, 1}, offsets = {0, 0};

  __device__ FactorPairs(const Params& params, const uint8_t* stage, int index) {
    const uint8_t* place = stage + index * sizeof(float);
    if (params.product.w.scale) scales = *reinterpret_cast<const float2*>(place + params.scales_start);
    if (params.product.w.offset) offsets = *reinterpret_cast<const float2*>(place + params.offsets_start);
  }
};

// The scales and offsets of a lane's four columns, which change where a span starts.
template <int kBits>
struct SpanFactors {
  float scale[2][2] = {{1, 1}, {1, 1}}, offset[2][2] = {};
  int next;     // where the next span starts, or -1
  int end = 0;  // of this one
  int index;    // among the stage's spans

  __device__ explicit SpanFactors(const Params& params) : next(params.spans > 0 ? 0 : -1) {}

  // Call this at each step at which a span may start, and `read` if one does.
  __device__ bool starts(int step, int depth) {
    if (step == 0) index = 0;
    return depth == next;
  }

  __device__ void read(const Params& params, const uint8_t* stage, int warp) {
    const QuantizedWeights& w = params.product.w;
    const int first = index++ * kTileColumns + warp * kWarpColumns;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [scales, offsets] = FactorPairs(params, stage, first + column_of(kBits, false, i, 0));
      scale[i][0] = scales.x, scale[i][1] = scales.y, offset[i][0] = offsets.x, offset[i][1] = offsets.y;
    }
    end += w.span;
    next = end < w.height ? end : -1;
  }
};

// For int8 inputs.
template <int kBits>
class IntegerWeights {
 public:
  static constexpr int kStepDepth = 32;

  // A register needs four neighbouring depths, which come from two matrices. Lanes with t >= 2 take theirs in the other
  // order, so that the lines of a matrix lie in different banks.
  __device__ IntegerWeights(const Params& params, const Tile&, int warp)
      : params_(params), even_(fresh_lane() % 4 < 2 ? 0x6420 : 0x2064) {
    const int lane = fresh_lane(), t = lane % 8 / 2;
    const int line = lane / 16 * 16 + 4 * t + 2 * (lane / 8 % 2 ^ t / 2) + lane % 2;
    offset_ = params.weights_start + params.weights.offset(line, warp * kWarpColumns * kBits / 8);
  }

  __device__ void load(const uint8_t* stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t address = shared_address(stage) + offset_ + (step * kStepDepth << params_.weights.line_shift);
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i) load_matrices<true>(raw_[step][i], address ^ 16 * i);
    }
  }

  __device__ Fragments decode(const uint8_t*, int step, int) const {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t* pair = &raw_[step][kBits == 8 ? i : 0][2 * half];
        const auto bytes = [&](int odd) { return __byte_perm(pair[0], pair[1], even_ + 0x1111 * odd); };
        fragments.word[i][2 * half] = kBits == 8 ? bytes(0) : bytes(i) << 4 & 0xf0f0f0f0;
        fragments.word[i][2 * half + 1] = kBits == 8 ? bytes(1) : bytes(i) & 0xf0f0f0f0;
      }
    }
    return fragments;
  }

 private:
  const Params& params_;
  uint32_t even_, offset_;
  uint32_t raw_[kSteps][kBits / 4][4];
};

// For 16-bit inputs.
template <class T, int kBits>
class HalfWeights {
 public:
  static constexpr int kStepDepth = 16;

  __device__ HalfWeights(const Params& params, const Tile&, int warp) : params_(params), warp_(warp), factors_(params) {
    const int line = fresh_lane() % kLoadDepth, byte = warp * kWarpColumns * kBits / 8 + fresh_lane() / kLoadDepth * 16;
    offset_ = params.weights_start + params.weights.offset(line, byte);
    round_factors();
  }

  __device__ void load(const uint8_t* stage) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      load_matrices<true>(raw_[i], shared_address(stage) + offset_ + (i * kLoadDepth << params_.weights.line_shift));
    }
  }

  __device__ Fragments decode(const uint8_t* stage, int step, int depth) {
    if (step * kStepDepth % kSpanMultiple == 0 && factors_.starts(step, depth)) {
      factors_.read(params_, stage, warp_);
      round_factors();
    }
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int lower = j % 2, half = j / 2;
        const uint32_t word = kBits == 8 ? raw_[step % kLoads][2 * i + half] >> 8 * lower
                                         : raw_[step / 2][step % 2 * 2 + half] >> 4 * (2 * i + lower);
        fragments.word[i][j] = dequantize<T, kBits>(word, scale_[i][lower], shift_[i][lower]);
      }
    }
    return fragments;
  }

 private:
  static constexpr int kLoadDepth = 128 / kBits, kLoads = kSteps * kStepDepth / kLoadDepth;

  __device__ void round_factors() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = factors_.scale[i / 2][i % 2], shift = scale * factors_.offset[i / 2][i % 2];
      scale_[i / 2][i % 2] = narrow_pair<T>(scale, scale);
      shift_[i / 2][i % 2] = narrow_pair<T>(shift, shift);
    }
  }

  const Params& params_;
  const int warp_;
  uint32_t offset_;
  SpanFactors<kBits> factors_;
  uint32_t scale_[2][2], shift_[2][2];
  uint32_t raw_[kLoads][4];
};

// For 16-bit inputs by w transposed. The warp's columns are 32 lines of w, all in one span, and the depth runs along
// them.
template <class T, int kBits>
class TransposedWeights {
 public:
  static constexpr int kStepDepth = 16;

  __device__ TransposedWeights(const Params& params, const Tile& tile, int warp) : params_(params) {
    const unsigned span = params.product.w.span,
                   index = (tile.column0 + warp * kWarpColumns) / span - tile.column0 / span;
    factors_ = min(index, params.spans - 1) * kSteps * kStepDepth + 2 * (fresh_lane() % 4);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int byte = 16 * chunk + fresh_lane() % 4 * sizeof(Pair);
      offset_[chunk] = params.weights_start + params.weights.offset(warp * kWarpColumns + fresh_lane() / 4, byte);
    }
  }

  __device__ void load(const uint8_t*) {}

  __device__ Fragments decode(const uint8_t* stage, int step, int) const {
    Fragments fragments;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = step * kStepDepth + 8 * half, byte = column * kBits / 8;
      const auto [scales, offsets] = FactorPairs(params_, stage, factors_ + column);
      const uint32_t scale = narrow_pair<T>(scales.x, scales.y);
      const uint32_t shift = narrow_pair<T>(scales.x * offsets.x, scales.y * offsets.y);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint8_t* line = stage + offset_[byte / 16] + (8 * i << params_.weights.line_shift);
        const uint32_t pair = *reinterpret_cast<const Pair*>(line + byte % 16);
        fragments.word[i / 2][i % 2 + 2 * half] =
            dequantize<T, kBits>(kBits == 8 ? __byte_perm(pair, 0, 0x4140) : pair * 0x1001, scale, shift);
      }
    }
    return fragments;
  }

 private:
  using Pair = std::conditional_t<kBits == 8, uint16_t, uint8_t>;
  static constexpr int kChunks = kSteps * kStepDepth * kBits / 128;

  const Params& params_;
  int factors_;
  uint32_t offset_[kChunks];
};

}  // namespace moefuse::cuda::sm90::quantized
