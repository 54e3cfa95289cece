#include "cuda/portable/quantized_loop.cuh"

namespace moefuse::cuda::portable {

template void launch_loop<QuantizedLoop<BFloat16, true>>(Context&, const QuantizedProduct&, const QuantizedEpilogue&,
                                                         const Launch&);
template void launch_loop<QuantizedLoop<Float16, true>>(Context&, const QuantizedProduct&, const QuantizedEpilogue&,
                                                        const Launch&);

}  // namespace moefuse::cuda::portable
