// The grouped GEMMs for any GPU from 8.0 on: one on the tensor cores, and a plain one for what that cannot take.
#pragma once

#include "cuda/any_epilogue.h"

namespace moefuse::cuda::portable {

// Whether the operands' lines are aligned, in a layout that has a main loop.
bool can_load(const Product& product, const AnyEpilogue& epilogue);
bool can_load(const QuantizedProduct& product, const AnyEpilogue& epilogue);

// The columns that the epilogue must take at a time.
template <class Epilogue>
constexpr int kPack = 16 / sizeof(typename Epilogue::template Op<BFloat16>::Value);

// For 16-bit or int8 inputs.
void multiply(Context& context, const Product& product, const AnyEpilogue& epilogue);
void multiply(Context& context, const QuantizedProduct& product, const AnyEpilogue& epilogue);

// For a Product or a QuantizedProduct of any float type and any strides.
template <class AnyProduct, class Epilogue>
void multiply_plainly(Context& context, const AnyProduct& product, const Epilogue& epilogue);

}  // namespace moefuse::cuda::portable
