#include "cuda/portable/quantized_loop.cuh"

namespace moefuse::cuda::portable {

template void launch_loop<QuantizedLoop<int8_t, false>>(Context&, const QuantizedProduct&, const QuantizedEpilogue&,
                                                        const Launch&);

}  // namespace moefuse::cuda::portable
