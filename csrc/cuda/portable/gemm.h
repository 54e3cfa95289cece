// The plain grouped GEMM: any GPU, any float type, any strides.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::portable {

template <class Epilogue>
void multiply(Context& context, const Product& product, const Epilogue& epilogue);

}  // namespace moefuse::cuda::portable
