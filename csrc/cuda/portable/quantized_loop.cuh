// The main loops for integer weights. The operands are swapped, and each warp has all of the tile's rows: so every
// weight is decoded once, and a tile of few rows costs little.
#pragma once

#include "cuda/portable/kernel.cuh"
#include "cuda/portable/quantized_loader.cuh"

namespace moefuse::cuda::portable {

template <class Stage>
class QuantizedTile {
  using T = typename Stage::Input;
  static constexpr bool kInteger = std::is_same_v<T, int8_t>;
  static constexpr int kOctets = Stage::kRows / 8, kSteps = Stage::kDepth / Stage::kStepDepth;

  // Of each 8 rows, lane 4g + t has rows 2t and 2t + 1. Those of its column `which` are in [octet][which / 2], from
  // which % 2 * 2 on.
  template <class Sum>
  using Sums = Sum[kOctets][2][4];

 public:
  __device__ QuantizedTile(const QuantizedProduct& product, const Tile& tile, uint8_t* shared)
      : product_(product), tile_(tile), shared_(shared), reader_(0), decoder_(product) {}

  // Sums the whole depth at once: 16-bit inputs, or int8 ones whose scales come last.
  template <class Finish>
  __device__ __forceinline__ void multiply_whole(Finish finish) {
    Sums<std::conditional_t<kInteger, int, float>> sums = {};
    walk_depth<Stage>(product_, tile_, shared_, [&](const Stage& stage, int depth) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply_step(sums, stage, step, depth, [](auto...) {});
    });
    hand_over(sums, finish);
  }

  // For int8 inputs with offsets or several spans: each span's exact sums are scaled into a total.
  template <class Finish>
  __device__ __forceinline__ void multiply_by_spans(Finish finish) {
    const QuantizedWeights& w = product_.w;
    Sums<float> totals = {};
    Sums<int> sums = {};
    int input_sums[kOctets][4] = {};  // which an offset multiplies; they are a product with ones
    int span_end = w.span;
    walk_depth<Stage>(product_, tile_, shared_, [&](const Stage& stage, int depth) {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        multiply_step(sums, stage, step, depth, [&](int octet, uint32_t first, uint32_t second) {
          constexpr uint32_t kOnes = 0x01010101;
          if (w.offset) multiply_add<int8_t>(input_sums[octet], {kOnes, kOnes, kOnes, kOnes}, first, second);
        });
        if (!within(span_end - 1 - depth - step * kSpanMultiple, kSpanMultiple)) continue;
        span_end += w.span;
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const auto [scale, offset] = FactorPair(w, stage, step, Stage::column(2 * pair));
#pragma unroll
          for (int i = 0; i < 4 * kOctets; ++i) {
            int& sum = sums[i / 4][pair][i % 4];
            float& total = totals[i / 4][pair][i % 4];
            total += scale[i / 2 % 2] * integer_unit(Stage::kBits) * sum;
            total += offset[i / 2 % 2] * input_sums[i / 4][i % 2];
            sum = 0;
          }
        }
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) input_sums[i / 4][i % 4] = 0;
      }
    });
    hand_over(totals, finish);
  }

 private:
  // Also shows each 8 rows' inputs to `observe`.
  template <class Sum, class Observe>
  __device__ __forceinline__ void multiply_step(Sums<Sum>& sums, const Stage& stage, int step, int depth,
                                                Observe observe) {
    WeightWords weights;
    decoder_.decode(weights, stage, step, depth + step * Stage::kStepDepth);
    uint32_t inputs[4];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet % 2 == 0) reader_.read(inputs, shared_address(stage.rows), octet / 2, step);
      const uint32_t first = inputs[octet % 2 * 2], second = inputs[octet % 2 * 2 + 1];
#pragma unroll
      for (int i = 0; i < 2; ++i) multiply_add<T>(sums[octet][i], weights[i], first, second);
      observe(octet, first, second);
    }
  }

  __device__ float scale_of_row(int line) const {
    if (!product_.a_scale) return 1;
    const int row = source_row(tile_, product_.gather, line);
    return row >= 0 ? product_.a_scale[row] : 1;
  }

  __device__ float bias_at(int64_t index) const {
    return product_.dtype == DType::kBFloat16 ? load<BFloat16, 1>(product_.bias, index)[0]
                                              : load<Float16, 1>(product_.bias, index)[0];
  }

  // Applies the factors that have waited for the finished sums, and the bias.
  template <class Sum, class Finish>
  __device__ __forceinline__ void hand_over(const Sums<Sum>& sums, Finish finish) const {
    const int lane = this_thread() % kWarp;
    float scale[4], bias[4], row_scales[ceil_div(Stage::kRows, kWarp)];
#pragma unroll
    for (int which = 0; which < 4; ++which) {
      const int column = tile_.column0 + Stage::column(which);
      const bool exists = column < product_.columns.count && tile_.group < product_.groups;
      const int64_t index = int64_t{tile_.group} * product_.columns.count + column;
      scale[which] = exists && scales_last(product_) && product_.w.scale ? product_.w.scale[index] : 1;
      scale[which] *= std::is_same_v<Sum, int> ? integer_unit(Stage::kBits) : 1;
      bias[which] = tile_.fill + (exists && product_.bias ? bias_at(index) : 0);
    }
#pragma unroll
    for (int i = 0; i * kWarp < Stage::kRows; ++i) row_scales[i] = kInteger ? scale_of_row(i * kWarp + lane) : 1;

    finish([&](auto& results) {
      const int first = Stage::column(0);
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int row = i / 2 * 8 + i % 2 + lane % 4 * 2;
        const float row_scale = kInteger ? __shfl_sync(kAllLanes, row_scales[i / 8], row % kWarp) : 1;
        const auto value = [&](int which) {
          return sums[i / 2][which / 2][which % 2 * 2 + i % 2] * scale[which] * row_scale + bias[which];
        };
#pragma unroll
        for (int which = 0; which < 4; which += Stage::kTransposed ? 1 : 2) {
          if constexpr (Stage::kTransposed) {
            results.put(row, first + Stage::distance(which), {value(which)});
          } else {
            results.put(row, first + Stage::distance(which), {value(which), value(which + 1)});
          }
        }
      }
    });
  }

  const QuantizedProduct& product_;
  const Tile& tile_;
  uint8_t* const shared_;
  const FragmentReader<typename Stage::Rows, true, true> reader_;
  Decoder<Stage> decoder_;
};

template <class T, bool kTransposed>
struct QuantizedLoop {
  static constexpr bool kInteger = std::is_same_v<T, int8_t>;
  static constexpr bool kOnlyStores = kTransposed;

  template <class Body>
  static __device__ __forceinline__ void with_half_type(DType dtype, Body body) {
    if constexpr (kInteger) {
      dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
    } else {
      body(T{});
    }
  }

  template <class Finish>
  static __device__ __forceinline__ void multiply(const QuantizedProduct& product, const Tile& tile, uint8_t* shared,
                                                  bool, Finish finish) {
    product.w.bits == 8 ? in_lowest_form<8>(product, tile, shared, finish)
                        : in_lowest_form<4>(product, tile, shared, finish);
  }

 private:
  // Backward is not for a token or two, and does without the lowest.
  template <int kBits, int kRows = kTransposed ? 32 : 16, class Finish>
  static __device__ __forceinline__ void in_lowest_form(const QuantizedProduct& product, const Tile& tile,
                                                        uint8_t* shared, Finish finish) {
    if constexpr (kRows < kTileRows) {
      if (tile.has_rows_from(kRows)) return in_lowest_form<kBits, 2 * kRows>(product, tile, shared, finish);
    }
    QuantizedTile<QuantizedStage<T, kBits, kTransposed, kRows>> form(product, tile, shared);
    if constexpr (kInteger && kRows < kTileRows) {
      if (!scales_last(product)) return form.multiply_by_spans(finish);
    }
    form.multiply_whole(finish);
  }
};

}  // namespace moefuse::cuda::portable
