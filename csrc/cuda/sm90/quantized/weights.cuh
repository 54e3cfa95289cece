// From weights as they are stored to wgmma's register operand.
//
// For each block, which starts at `depth`, a reader has `load(stage, depth)`, and then `decode(fragments, stage, step,
// depth)` for each batch of steps.
#pragma once

#include "cuda/dequantize.cuh"
#include "cuda/sm90/quantized/factors.cuh"

namespace moefuse::cuda::sm90::quantized {

// For int8 inputs.
template <int kBits>
class IntegerWeights {
 public:
  static constexpr int kStepDepth = 32, kBlockSteps = kSteps;

  // A register needs four neighbouring depths, which come from two matrices. Lanes with t >= 2 take theirs in the other
  // order, so that the lines of a matrix lie in different banks.
  __device__ IntegerWeights(const Params& params, const Tile&, int warp)
      : params_(params), even_(fresh_lane() % 4 < 2 ? 0x6420 : 0x2064) {
    const int lane = fresh_lane(), t = lane % 8 / 2;
    const int line = lane / 16 * 16 + 4 * t + 2 * (lane / 8 % 2 ^ t / 2) + lane % 2;
    offset_ = params.weights_start + params.weights.offset(line, warp * kWarpColumns * kBits / 8);
  }

  __device__ void load(const uint8_t* stage, int) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t address = shared_address(stage) + offset_ + (step * kStepDepth << params_.weights.line_shift);
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i) load_matrices<true>(raw_[step][i], address ^ 16 * i);
    }
  }

  template <int kBatch>
  __device__ void decode(Fragments (&fragments)[kBatch], const uint8_t*, int step, int) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) fragments[i] = decode_step(step + i);
  }

 private:
  __device__ Fragments decode_step(int step) const {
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

  const Params& params_;
  uint32_t even_, offset_;
  uint32_t raw_[kSteps][kBits / 4][4];
};

// Decodes to bfloat16 in two instructions. Read as a bfloat16, a byte is its unsigned value times 2^-133, so that one
// fused multiply-add takes off the bias and scales, with a single rounding. No bfloat16 is as large as 2^133, hence the
// results count in units of kUnit, and scales must be less than 2^32.
struct SubnormalDecoder {
  static constexpr float kUnit = 0x1p37f;

  // What a scale must be multiplied by.
  static __device__ constexpr float multiplier(bool high_half) { return high_half ? 0x1p92f : 0x1p96f; }

  // The integers are in the low bytes of the word's halves. `shift` is the lowest integer times its scale, in units.
  template <int kBits>
  static __device__ __forceinline__ uint32_t decode(uint32_t word, bool high_half, uint32_t scale, uint32_t shift) {
    constexpr uint32_t kSign = 0x00010001 << (kBits - 1), kAll = 2 * kSign - 0x00010001;
    word = mask_and_flip(word, kAll << 4 * high_half, kSign << 4 * high_half);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(scale), "r"(shift));
    return word;
  }
};

// What 1 in a weight that HalfWeights has decoded is worth.
template <class T>
constexpr float kHalfUnit = std::is_same_v<T, BFloat16> ? SubnormalDecoder::kUnit : 1;

// For 16-bit inputs.
template <class T, int kBits>
class HalfWeights {
 public:
  static constexpr int kStepDepth = 16, kBlockSteps = kSteps * lines_in_stage(sizeof(T), kBits, false);

  __device__ HalfWeights(const Params& params, const Tile&, int warp) : params_(params), warp_(warp), factors_(params) {
    const int line = fresh_lane() % kLoadDepth, byte = warp * kWarpColumns * kBits / 8 + fresh_lane() / kLoadDepth * 16;
    offset_ = params.weights_start + params.weights.offset(line, byte);
    is_quick() ? round_factors<true>() : round_factors<false>();
  }

  __device__ void load(const uint8_t* stage, int depth) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      load_matrices<true>(raw_[i], shared_address(stage) + offset_ + (i * kLoadDepth << params_.weights.line_shift));
    }
    if (factors_.starts(0, depth)) is_quick() ? read_factors<true>(stage) : read_factors<false>(stage);
  }

  __device__ void decode(Fragments (&fragments)[kSteps], const uint8_t* stage, int first, int depth) {
    is_quick() ? decode_line<true>(fragments, stage, first, depth) : decode_line<false>(fragments, stage, first, depth);
  }

 private:
  static constexpr int kLoadDepth = 128 / kBits, kLoads = kBlockSteps * kStepDepth / kLoadDepth;

  __device__ bool is_quick() const { return std::is_same_v<T, BFloat16> && params_.one_scale_per_line; }

  template <bool kQuick>
  __device__ void read_factors(const uint8_t* stage) {
    factors_.template read<kQuick>(params_, stage, warp_);
    round_factors<kQuick>();
  }

  template <bool kQuick>
  __device__ void round_factors() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float plain = factors_.scale[i / 2][i % 2];
      const float scale = plain * (kQuick ? SubnormalDecoder::multiplier(kBits == 4 && i % 2) : 1 / kHalfUnit<T>);
      const float shift = kQuick ? plain * (-(1 << (kBits - 1)) / kHalfUnit<T>) : scale * factors_.offset[i / 2][i % 2];
      scale_[i / 2][i % 2] = narrow_pair<T>(scale * kScaleBoost<T, kBits>, scale * kScaleBoost<T, kBits>);
      shift_[i / 2][i % 2] = narrow_pair<T>(shift, shift);
    }
  }

  template <bool kQuick>
  __device__ void decode_line(Fragments (&fragments)[kSteps], const uint8_t* stage, int first, int depth) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int step = first + i;
      const bool may_start = step > 0 && (kQuick ? i == 0 : i * kStepDepth % kSpanMultiple == 0);
      if (may_start && factors_.starts(step, depth + step * kStepDepth)) read_factors<kQuick>(stage);
      fragments[i] = decode_step<kQuick>(step);
    }
  }

  template <bool kQuick>
  __device__ Fragments decode_step(int step) const {
    Fragments fragments;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int i = j / 4, lower = j % 2, half = j / 2 % 2;
      const bool high = kBits == 4 && lower;  // half of its byte
      const uint32_t bytes =
          kBits == 8 ? raw_[step % kLoads][2 * i + half] >> 8 * lower : raw_[step / 2][step % 2 * 2 + half] >> 8 * i;
      const uint32_t scale = scale_[i][lower], shift = shift_[i][lower];
      fragments.word[i][j % 4] = kQuick ? SubnormalDecoder::decode<kBits>(bytes, high, scale, shift)
                                        : dequantize<T, kBits>(bytes >> 4 * high, scale, shift);
    }
    return fragments;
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
  static constexpr int kStepDepth = 16, kBlockSteps = kSteps;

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

  __device__ void load(const uint8_t*, int) {}

  __device__ void decode(Fragments (&fragments)[1], const uint8_t* stage, int step, int) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = step * kStepDepth + 8 * half, byte = column * kBits / 8;
      const auto [scales, offsets] = FactorPairs(params_, stage, factors_ + column);
      const uint32_t scale = narrow_pair<T>(scales.x * kScaleBoost<T, kBits>, scales.y * kScaleBoost<T, kBits>);
      const uint32_t shift = narrow_pair<T>(scales.x * offsets.x, scales.y * offsets.y);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint8_t* line = stage + offset_[byte / 16] + (8 * i << params_.weights.line_shift);
        const uint32_t pair = *reinterpret_cast<const Pair*>(line + byte % 16);
        fragments[0].word[i / 2][i % 2 + 2 * half] =
            dequantize<T, kBits>(kBits == 8 ? __byte_perm(pair, 0, 0x4140) : pair * 0x1001, scale, shift);
      }
    }
  }

 private:
  using Pair = std::conditional_t<kBits == 8, uint16_t, uint8_t>;
  static constexpr int kChunks = kSteps * kStepDepth * kBits / 128;

  const Params& params_;
  int factors_;
  uint32_t offset_[kChunks];
};

}  // namespace moefuse::cuda::sm90::quantized
