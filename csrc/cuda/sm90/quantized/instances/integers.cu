#include "cuda/sm90/quantized/kernel.cuh"

namespace moefuse::cuda::sm90::quantized {

void multiply_integers(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  launch_loop<WholeDepth<int8_t>>(context, product, epilogue);
}

}  // namespace moefuse::cuda::sm90::quantized
