// The Hopper grouped GEMM, for bf16 and fp16.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::sm90 {

// Whether the operands' layout suits TMA and the gather.
bool can_load(const Product& product);

void multiply(Context& context, const Product& product, const Store& epilogue);
void multiply(Context& context, const Product& product, const Addmm& epilogue);
void multiply(Context& context, const Product& product, const Activate& epilogue);
void multiply(Context& context, const Product& product, const ActivateGrad& epilogue);
void multiply(Context& context, const Product& product, const Finalize& epilogue);

}  // namespace moefuse::cuda::sm90
