// Reads scales and offsets from a stage.
#pragma once

#include "cuda/sm90/quantized/fragments.cuh"

namespace moefuse::cuda::sm90::quantized {

// Two neighbouring columns' factors in a stage.
struct FactorPairs {
  float2 scales = {1, 1}, offsets = {0, 0};

  __device__ FactorPairs(const Params& params, const uint8_t* stage, int index, bool only_scales = false) {
    const uint8_t* place = stage + index * sizeof(float);
    if (only_scales || params.product.w.scale) scales = *reinterpret_cast<const float2*>(place + params.scales_start);
    if (!only_scales && params.product.w.offset)
      offsets = *reinterpret_cast<const float2*>(place + params.offsets_start);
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

  template <bool kOnlyScales>
  __device__ void read(const Params& params, const uint8_t* stage, int warp) {
    const QuantizedWeights& w = params.product.w;
    const int first = index++ * kTileColumns + warp * kWarpColumns;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [scales, offsets] = FactorPairs(params, stage, first + column_of(kBits, false, i, 0), kOnlyScales);
      scale[i][0] = scales.x, scale[i][1] = scales.y, offset[i][0] = offsets.x, offset[i][1] = offsets.y;
    }
    end += w.span;
    next = end < w.height ? end : -1;
  }
};

}  // namespace moefuse::cuda::sm90::quantized
