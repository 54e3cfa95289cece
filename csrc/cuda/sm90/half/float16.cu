#include "cuda/sm90/half/dispatch.cuh"

namespace moefuse::cuda::sm90 {

template void multiply<Float16>(Context&, const Product&, const AnyEpilogue&);

}  // namespace moefuse::cuda::sm90
