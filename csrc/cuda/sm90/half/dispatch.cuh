// From run-time layouts and epilogues to a kernel.
#pragma once

#include "cuda/sm90/half/loop.cuh"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

template <class T, class Epilogue>
void multiply_halves(Context& context, const Product& product, const Epilogue& epilogue) {
  if constexpr (kWritesDensely<Epilogue>) {
    // Only wgrad is stored transposed, and both its operands lie across the depth.
    if (transposes(epilogue))
      return launch_loop<HalfLoop<T, Major::kOuter, Major::kOuter>, true>(context, product, epilogue);
  }
  with_major(product.b, [&](auto b) {
    constexpr Major kB = decltype(b)::value;
    if constexpr (kWritesDensely<Epilogue>) {
      if (major_of(product.a) == Major::kOuter)
        return launch_loop<HalfLoop<T, Major::kOuter, kB>>(context, product, epilogue);
    }
    launch_loop<HalfLoop<T, Major::kDepth, kB>>(context, product, epilogue);
  });
}

// Only wgrad accumulates, so the other layouts are not compiled for it.
template <class T>
void multiply_halves(Context& context, const Product& product, const Accumulate& epilogue) {
  using Loop = HalfLoop<T, Major::kOuter, Major::kOuter>;
  if (major_of(product.a) != Loop::kA || major_of(product.b) != Loop::kB)
    throw std::logic_error("moefuse: the kernels that accumulate were not built for this layout");
  transposes(epilogue) ? launch_loop<Loop, true>(context, product, epilogue)
                       : launch_loop<Loop>(context, product, epilogue);
}

template <class T>
void multiply(Context& context, const Product& product, const AnyEpilogue& any) {
  std::visit([&](const auto& epilogue) { multiply_halves<T>(context, product, epilogue); }, any);
}

}  // namespace moefuse::cuda::sm90
