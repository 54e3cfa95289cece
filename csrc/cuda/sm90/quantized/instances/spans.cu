#include "cuda/sm90/quantized/kernel.cuh"

namespace moefuse::cuda::sm90::quantized {

void multiply_spans(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  if (spans_are_whole_lines(product)) return launch_loop<SpanBySpan<kSteps>>(context, product, epilogue);
  launch_loop<SpanBySpan<1>>(context, product, epilogue);
}

}  // namespace moefuse::cuda::sm90::quantized
