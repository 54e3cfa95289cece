// From integer weights in a stage to the first operand of the tensor cores.
//
// A warp has 32 of the tile's columns, as the 16 rows of two instructions. Lane 4g + t has rows g and g + 8 of each,
// and so four columns. Which they are is chosen so that decoding moves nothing between lanes.
#pragma once

#include "cuda/dequantize.cuh"
#include "cuda/portable/panel.cuh"

namespace moefuse::cuda::portable {

constexpr int kWarpColumns = kTileColumns / kWarps;

// A block of the depth: the inputs' rows, the weights as they are stored, and their factors.
template <class T, int kWeightBits, bool kTransposes, int kTileHeight>
struct QuantizedStage {
  using Input = T;
  static constexpr int kBits = kWeightBits, kRows = kTileHeight;
  static constexpr bool kTransposed = kTransposes;
  // With few rows the time goes to the weights, so a block has as many bytes of them for either width.
  static constexpr int kDepth = kRows <= 32 ? 512 / kBits : 64, kStepDepth = kStepBytes / sizeof(T);

  using Rows = Panel<kRows, kDepth, 8 * sizeof(T)>;
  using Weights =
      std::conditional_t<kTransposed, Panel<kTileColumns, kDepth, kBits>, Panel<kDepth, kTileColumns, kBits>>;
  // One line for each run of kSpanMultiple lines of weights, which all lie in one span.
  using Factors = float[Weights::kLines / kSpanMultiple][Weights::kLineElements];

  uint8_t rows[Rows::kBytes], weights[Weights::kBytes];
  Factors scales, offsets;

  // From the lane's first column to its column `which`.
  static __device__ constexpr int distance(int which) {
    return kTransposed ? 8 * which : kBits == 8 ? which / 2 * 16 + which % 2 : which;
  }

  // In the tile.
  static __device__ int column(int which) {
    const unsigned thread = this_thread(), side_by_side = kTransposed ? 1 : 16 / kBits;
    return thread / kWarp * kWarpColumns + thread % kWarp / 4 * side_by_side + distance(which);
  }
};

// The scales and offsets at two neighbouring places of a line.
struct FactorPair {
  Pack<float, 2> scale = {1, 1}, offset = {0, 0};

  template <class Stage>
  __device__ FactorPair(const QuantizedWeights& w, const Stage& stage, int line, int place) {
    if (w.scale) scale = load<float, 2>(stage.scales[line], place);
    if (w.offset) offset = load<float, 2>(stage.offsets[line], place);
  }
};

// Each decoder gives, for a step of a stage, `words[which / 2][which % 2 + 2 * half]`: the lane's column `which` in one
// half of the step's depth.
using WeightWords = uint32_t[2][4];

// For int8 inputs.
template <class Stage>
class IntegerDecoder {
  using P = typename Stage::Weights;

 public:
  // A word needs four neighbouring depths, two from each of two matrices. The lanes with t >= 2 swap the matrices, or
  // the lines of one would share their banks.
  __device__ IntegerDecoder(const QuantizedProduct&) {
    const unsigned thread = this_thread(), lane = thread % kWarp, receiver = lane % 8 / 2;
    const unsigned pair = 2 * receiver + (lane / 8 % 2 != receiver / 2);
    offset_ = P::offset(lane / 16 * 16 + 2 * pair + lane % 2, thread / kWarp * kWarpColumns * Stage::kBits / 8);
    even_bytes_ = lane % 4 < 2 ? 0x6420 : 0x2064;
  }

  __device__ __forceinline__ void decode(WeightWords& words, const Stage& stage, int step, int) const {
    uint32_t stored[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (Stage::kBits == 8 || i == 0)
        load_matrices<true>(stored, shared_address(stage.weights) + P::moved(offset_, step * 32, i * kChunkBytes));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int odd = Stage::kBits == 8 ? j % 2 : i;
        const uint32_t bytes = __byte_perm(stored[j / 2 * 2], stored[j / 2 * 2 + 1], even_bytes_ + 0x1111 * odd);
        words[i][j] = Stage::kBits == 8 ? bytes : (j % 2 ? bytes : bytes << 4) & 0xf0f0f0f0;
      }
    }
  }

 private:
  uint32_t offset_, even_bytes_;
};

// For 16-bit inputs. The factors stay in registers until the next span.
template <class Stage>
class HalfDecoder {
  using T = typename Stage::Input;
  using P = typename Stage::Weights;
  static constexpr int kBits = Stage::kBits;

 public:
  __device__ HalfDecoder(const QuantizedProduct& product) : w_(product.w), next_span_(scales_last(product) ? -1 : 0) {
    const unsigned thread = this_thread(), second_chunk = kBits == 8 ? thread % kWarp / 16 * kChunkBytes : 0;
    offset_ = P::offset(thread % 16, thread / kWarp * kWarpColumns * kBits / 8 + second_chunk);
#pragma unroll
    for (int which = 0; which < 4; ++which) use(which, 1, 0);
  }

  __device__ __forceinline__ void decode(WeightWords& words, const Stage& stage, int step, int depth) {
    if (step * Stage::kStepDepth % kSpanMultiple == 0 && depth == next_span_) {
      next_span_ += w_.span;
#pragma unroll
      for (int which = 0; which < 4; which += 2) {
        const auto [scale, offset] =
            FactorPair(w_, stage, step * Stage::kStepDepth / kSpanMultiple, Stage::column(which));
        use(which, scale[0], offset[0]);
        use(which + 1, scale[1], offset[1]);
      }
    }
    uint32_t stored[kBits / 2];
    load_matrices<true>(stored, shared_address(stage.weights) + P::moved(offset_, step * Stage::kStepDepth, 0));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int which = i % 4, half = i / 4, first_bit = which * kBits;
      words[which / 2][which % 2 + 2 * half] =
          dequantize<T, kBits>(stored[first_bit / 16 * 2 + half] >> first_bit % 16, scale_[which], shift_[which]);
    }
  }

 private:
  __device__ __forceinline__ void use(int which, float scale, float offset) {
    scale_[which] = narrow_pair<T>(scale * kScaleBoost<T, kBits>, scale * kScaleBoost<T, kBits>);
    shift_[which] = narrow_pair<T>(scale * offset, scale * offset);
  }

  const QuantizedWeights& w_;
  int next_span_;
  uint32_t offset_, scale_[4], shift_[4];
};

// For 16-bit inputs by w transposed. A warp's columns are 32 lines of w, and the factors change along them.
template <class Stage>
class TransposedDecoder {
  using T = typename Stage::Input;
  using P = typename Stage::Weights;
  static constexpr int kBits = Stage::kBits;
  using TwoWeights = std::conditional_t<kBits == 8, uint16_t, uint8_t>;

 public:
  __device__ TransposedDecoder(const QuantizedProduct& product) : w_(product.w) {
    const unsigned thread = this_thread();
    offset_ = P::offset(Stage::column(0), thread % 4 * sizeof(TwoWeights));
    factors_ = thread / kWarp * Stage::kDepth + thread % 4 * 2;
  }

  __device__ __forceinline__ void decode(WeightWords& words, const Stage& stage, int step, int) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int depth = step * Stage::kStepDepth + 8 * half;
      const auto [scale, offset] = FactorPair(w_, stage, 0, factors_ + depth);
      const uint32_t scales = narrow_pair<T>(scale[0] * kScaleBoost<T, kBits>, scale[1] * kScaleBoost<T, kBits>);
      const uint32_t shifts = narrow_pair<T>(scale[0] * offset[0], scale[1] * offset[1]);
#pragma unroll
      for (int which = 0; which < 4; ++which) {
        const uint32_t two =
            *reinterpret_cast<const TwoWeights*>(stage.weights + P::moved(offset_, 8 * which, depth * kBits / 8));
        const uint32_t spread = kBits == 8 ? __byte_perm(two, 0, 0x4140) : two * 0x1001;
        words[which / 2][which % 2 + 2 * half] = dequantize<T, kBits>(spread, scales, shifts);
      }
    }
  }

 private:
  const QuantizedWeights& w_;
  uint32_t offset_, factors_;
};

template <class Stage>
using Decoder =
    std::conditional_t<sizeof(typename Stage::Input) == 1, IntegerDecoder<Stage>,
                       std::conditional_t<Stage::kTransposed, TransposedDecoder<Stage>, HalfDecoder<Stage>>>;

}  // namespace moefuse::cuda::portable
