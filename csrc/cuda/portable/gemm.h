// The plain grouped GEMM: any GPU, any float type, any strides.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::portable {

// For a Product or a QuantizedProduct.
template <class AnyProduct, class Epilogue>
void multiply(Context& context, const AnyProduct& product, const Epilogue& epilogue);

}  // namespace moefuse::cuda::portable
