// Rows times a projection's weights. This is the only place that chooses a kernel by the weights' format.
#pragma once

#include "ops/layer/rows.h"

namespace moefuse::ops {

// LoRA extends the GEMM's K dimension by the rank: [x | x A^T] x [W | B]^T. This is the thin factor x A^T, or dy B in
// backward: [rows, rank], with zeros past the last group. Without an adapter the rank is 0.
Tensor low_rank(const Rows& rows, const Input& input, const Projection& projection, Pass pass);

// What becomes of the rows past the last group.
enum class Rest { kSkipped, kZeros };

// Hands input x weights to the epilogue, with the adapter's term and, in forward, the bias. `thin` is from `low_rank`.
//
// `stored` is the tensor in which the epilogue keeps those values as they are, if it does. It may be replaced.
void project(const Rows& rows, Input& input, const Tensor& thin, const Projection& projection, Pass pass, Rest rest,
             const AnyEpilogue& epilogue, Tensor* stored);

}  // namespace moefuse::ops
