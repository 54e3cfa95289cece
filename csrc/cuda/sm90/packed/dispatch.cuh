// From a run-time epilogue to a kernel.
#pragma once

#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/packed/loop.cuh"

namespace moefuse::cuda::sm90 {

template <class T>
void multiply(Context& context, const PackedProduct& product, const AnyEpilogue& any) {
  const Decoding decoding(product.w);
  const auto run = [&](auto major, const auto* epilogue) {
    if (epilogue) launch_loop<PackedLoop<T, decltype(major)::value>>(context, product, *epilogue, decoding);
    return epilogue != nullptr;
  };
  constexpr std::integral_constant<Major, Major::kDepth> kForward;
  constexpr std::integral_constant<Major, Major::kOuter> kBackward;
  const bool ran = product.backward ? run(kBackward, std::get_if<Store>(&any)) || run(kBackward, std::get_if<ActivateGrad>(&any))
                                    : run(kForward, std::get_if<Store>(&any)) || run(kForward, std::get_if<Activate>(&any));
  if (!ran) throw std::logic_error("moefuse: the kernels for packed weights were not built for this epilogue");
}

}  // namespace moefuse::cuda::sm90
