#include "cuda/portable/float_loop.cuh"

namespace moefuse::cuda::portable {

template void launch_loop<FloatLoop<BFloat16, Lean>>(Context&, const Product&, const AnyEpilogue&, const Launch&);

}  // namespace moefuse::cuda::portable
