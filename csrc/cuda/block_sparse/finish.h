// The last pass of a block-sparse weight gradient.
#pragma once

#include "common/block_sparse.h"
#include "cuda/context.h"

namespace moefuse::cuda::block_sparse {

// Adds up `partial` [splits, blocks, size, size] in order, which gives S, and writes `out` and `gate_grad` from it.
// `splits` may be 0. Without `gate_grad`, the sums of a block whose gate is closed are not read.
void finish(Context& context, const SparseWeightGrad& grad, const float* partial, int splits);

}  // namespace moefuse::cuda::block_sparse
