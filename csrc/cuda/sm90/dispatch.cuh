// From run-time types and layouts to a kernel, and its launch.
#pragma once

#include "cuda/sm90/gemm.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/params.cuh"

namespace moefuse::cuda::sm90 {

template <class V, class Epilogue>
void launch_variant(Context& context, const Product& product, const Epilogue& epilogue) {
  const Launch prepared = prepare(context, product, V::template DrainFor<Epilogue>::kWidest);
  launch(context, prepared.shape, grouped_gemm<V, Epilogue>, prepared.params, epilogue);
}

template <class Body>
void with_major(const Operand& operand, Body&& body) {
  if (major_of(operand) == Major::kDepth) return body(std::integral_constant<Major, Major::kDepth>{});
  body(std::integral_constant<Major, Major::kOuter>{});
}

// For epilogues whose A always lies row by row.
template <class Epilogue>
void multiply_rows(Context& context, const Product& product, const Epilogue& epilogue) {
  with_half_type(product.dtype, [&](auto type) {
    with_major(product.b, [&](auto b) {
      launch_variant<Variant<decltype(type), Major::kDepth, decltype(b)::value>>(context, product, epilogue);
    });
  });
}

// Only weight gradients are stored transposed, and both their operands lie across the depth.
template <class Epilogue>
void multiply_any_layout(Context& context, const Product& product, const Epilogue& epilogue) {
  with_half_type(product.dtype, [&](auto type) {
    using T = decltype(type);
    if (epilogue.out.transposed()) {
      return launch_variant<Variant<T, Major::kOuter, Major::kOuter, true>>(context, product, epilogue);
    }
    with_major(product.a, [&](auto a) {
      with_major(product.b, [&](auto b) {
        launch_variant<Variant<T, decltype(a)::value, decltype(b)::value>>(context, product, epilogue);
      });
    });
  });
}

}  // namespace moefuse::cuda::sm90
