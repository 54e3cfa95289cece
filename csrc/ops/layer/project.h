// Rows times a projection's weights. This is the only place that chooses a kernel by the weights' format.
#pragma once

#include "ops/layer/rows.h"

namespace moefuse::ops {

// What becomes of the rows past the last group.
enum class Rest { kSkipped, kZeros };

// Hands input x weights to the epilogue, with the adapter's term and, in forward, the bias. `thin` is from
// `ThinProducts`.
//
// `stored` is the tensor in which the epilogue keeps those values as they are, if it does. It may be replaced.
void project(const Rows& rows, Input& input, const Tensor& thin, const Projection& projection, Pass pass, Rest rest,
             const AnyEpilogue& epilogue, Tensor* stored);

}  // namespace moefuse::ops
