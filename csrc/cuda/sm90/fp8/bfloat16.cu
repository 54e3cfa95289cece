#include "cuda/sm90/fp8/dispatch.cuh"

namespace moefuse::cuda::sm90 {

template void multiply<BFloat16>(Context&, const Fp8Product&, const AnyEpilogue&);

}  // namespace moefuse::cuda::sm90
