// A launch's parameters.
#pragma once

#include "cuda/sm90/quantized/gemm.h"
#include "cuda/sm90/quantized/pipeline.cuh"

namespace moefuse::cuda::sm90::quantized {

struct Launch {
  Params params;
  Shape shape;
};

inline int input_bytes(const QuantizedProduct& product) { return product.integer ? 1 : 2; }

inline bool spans_are_whole_lines(const QuantizedProduct& product) {
  return product.w.spans == 1 || product.w.span * input_bytes(product) % kLineBytes == 0;
}

Launch prepare(Context& context, const QuantizedProduct& product, int most_rows);

// Each has a file of its own, so that they compile side by side.
void multiply_integers(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);
void multiply_spans(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);
void multiply_halves(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);
void multiply_transposed(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);

}  // namespace moefuse::cuda::sm90::quantized
