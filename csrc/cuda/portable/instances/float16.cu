#include "cuda/portable/float_loop.cuh"

namespace moefuse::cuda::portable {

template void launch_loop<FloatLoop<Float16, Roomy>>(Context&, const Product&, const AnyEpilogue&, const Launch&);

}  // namespace moefuse::cuda::portable
