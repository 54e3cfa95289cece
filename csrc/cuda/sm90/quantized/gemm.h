// The Hopper grouped GEMM for quantised weights.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::sm90::quantized {

constexpr int kPack = 4;  // columns that an epilogue gets at a time

// The kernels choose their epilogue at run time, since it is small beside their main loops. One member is set.
struct AnyEpilogue {
  enum class Kind : int { kFinalize, kStore, kActivate, kActivateGrad } kind;
  Finalize finalize = {};
  Store store = {};
  Activate activate = {};
  ActivateGrad activate_grad = {};

  AnyEpilogue(const Finalize& epilogue) : kind(Kind::kFinalize), finalize(epilogue) {}
  AnyEpilogue(const Store& epilogue) : kind(Kind::kStore), store(epilogue) {}
  AnyEpilogue(const Activate& epilogue) : kind(Kind::kActivate), activate(epilogue) {}
  AnyEpilogue(const ActivateGrad& epilogue) : kind(Kind::kActivateGrad), activate_grad(epilogue) {}
};

// Whether the operands' layout suits TMA and the gather.
bool can_load(const QuantizedProduct& product);

// Finalize and Activate are for w as it is, ActivateGrad for w transposed. Only Finalize takes a `dtype` of fp32.
void multiply(Context& context, const QuantizedProduct& product, const AnyEpilogue& epilogue);

}  // namespace moefuse::cuda::sm90::quantized
