// The Hopper grouped GEMM. T is BFloat16 or Float16; each pair of it and a kind of product compiles in its own file.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::sm90 {

// Whether the operands' layout suits TMA and the gather.
bool can_load(const Product& product);
bool can_load(const PackedProduct& product);

template <class T>
void multiply(Context& context, const Product& product, const AnyEpilogue& epilogue);
template <class T>
void multiply(Context& context, const PackedProduct& product, const AnyEpilogue& epilogue);
template <class T>
void multiply(Context& context, const Fp8Product& product, const AnyEpilogue& epilogue);

// No other kernel could take it, so this throws unless it can.
void run(Context& context, const Fp8Product& product, const AnyEpilogue& epilogue);

}  // namespace moefuse::cuda::sm90
