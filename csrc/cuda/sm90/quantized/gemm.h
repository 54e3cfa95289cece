// The Hopper grouped GEMM for quantised weights.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::sm90::quantized {

constexpr int kPack = 4;  // columns that an epilogue gets at a time

// Whether the operands' layout suits TMA and the gather.
bool can_load(const QuantizedProduct& product);

// Only Finalize takes a `dtype` of fp32.
void multiply(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);

}  // namespace moefuse::cuda::sm90::quantized
