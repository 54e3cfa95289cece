#include "cuda/sm90/packed/dispatch.cuh"

namespace moefuse::cuda::sm90 {

template void multiply<BFloat16>(Context&, const PackedProduct&, const AnyEpilogue&);

}  // namespace moefuse::cuda::sm90
