// Forward on a token or a few, in the two kernels of cuda/few_tokens.
#pragma once

#include "ops/device.h"
#include "ops/layer/layer.h"

namespace moefuse::ops {

// Whether those kernels have all that the layer asks for.
bool has_few_tokens(const Layer& layer, bool in_order);

void run_few_tokens(Device& device, const Layer& layer, const Sort& sort, const Combine& combine);

}  // namespace moefuse::ops
