// The launch of one of the kernel's variants.
#pragma once

#include "cuda/sm90/gemm.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/params.cuh"

namespace moefuse::cuda::sm90 {

// `product` is a Product, a PackedProduct or an Fp8Product.
template <class Loop, bool kTransposes = false, class AnyProduct, class Epilogue>
void launch_loop(Context& context, const AnyProduct& product, const Epilogue& epilogue,
                 const typename Loop::Arguments& arguments = {}) {
  const Launch prepared = prepare(context, product, DrainFor<Loop, Epilogue, kTransposes>::kWidest);
  launch(context, prepared.shape, grouped_gemm<Loop, Epilogue, kTransposes>, prepared.params, arguments, epilogue);
}

template <class Body>
void with_major(const Operand& operand, Body&& body) {
  if (major_of(operand) == Major::kDepth) return body(std::integral_constant<Major, Major::kDepth>{});
  body(std::integral_constant<Major, Major::kOuter>{});
}

}  // namespace moefuse::cuda::sm90
