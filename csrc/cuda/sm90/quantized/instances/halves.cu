#include "cuda/sm90/quantized/kernel.cuh"

namespace moefuse::cuda::sm90::quantized {

void multiply_halves(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  if (product.dtype == DType::kBFloat16) return launch_loop<WholeDepth<BFloat16>>(context, product, epilogue);
  launch_loop<WholeDepth<Float16>>(context, product, epilogue);
}

}  // namespace moefuse::cuda::sm90::quantized
