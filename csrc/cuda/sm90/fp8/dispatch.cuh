// From a run-time epilogue to a kernel.
#pragma once

#include "cuda/sm90/fp8/loop.cuh"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

template <class T, class Epilogue>
void multiply_fp8(Context& context, const Fp8Product& product, const Epilogue& epilogue) {
  const typename Fp8Loop<T>::Arguments scales = {product.a_scales, product.b_scales};
  if constexpr (Epilogue::template Op<T>::kScatters) {
    throw std::logic_error("moefuse: the layer's FP8 kernels were not built for this epilogue");
  } else {
    if constexpr (kWritesDensely<Epilogue>) {
      if (transposes(epilogue)) return launch_loop<Fp8Loop<T>, true>(context, product, epilogue, scales);
    }
    launch_loop<Fp8Loop<T>>(context, product, epilogue, scales);
  }
}

template <class T>
void multiply(Context& context, const Fp8Product& product, const AnyEpilogue& any) {
  std::visit([&](const auto& epilogue) { multiply_fp8<T>(context, product, epilogue); }, any);
}

}  // namespace moefuse::cuda::sm90
