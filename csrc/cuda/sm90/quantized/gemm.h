// The Hopper grouped GEMM for quantised weights.
#pragma once

#include "cuda/any_epilogue.h"

namespace moefuse::cuda::sm90::quantized {

constexpr int kPack = 4;  // columns that an epilogue gets at a time

// Whether the operands' layout suits TMA and the gather.
bool can_load(const QuantizedProduct& product);

// Finalize and Activate are for w as it is, ActivateGrad for w transposed. Only Finalize takes a `dtype` of fp32.
void multiply(Context& context, const QuantizedProduct& product, const AnyEpilogue& epilogue);

}  // namespace moefuse::cuda::sm90::quantized
