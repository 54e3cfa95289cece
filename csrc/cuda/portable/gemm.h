// The grouped GEMMs for any GPU from 8.0 on: one on the tensor cores, and a plain one for what that cannot take.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::portable {

// Whether the operands' lines are aligned, in a layout that has a main loop.
bool can_load(const Product& product, const AnyEpilogue& epilogue);
bool can_load(const QuantizedProduct& product, const QuantizedEpilogue& epilogue);

// For an epilogue that `takes_whole_chunks`.
void multiply(Context& context, const Product& product, const AnyEpilogue& epilogue);
void multiply(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);

// The thin GEMM, for forward on a few 16-bit rows an expert.
bool can_load(const PackedProduct& product, const AnyEpilogue& epilogue);
void multiply(Context& context, const PackedProduct& product, const AnyEpilogue& epilogue);

// For any float type and any strides.
void multiply_plainly(Context& context, const Product& product, const AnyEpilogue& epilogue);
void multiply_plainly(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);

}  // namespace moefuse::cuda::portable
