// Block-sparse products by wgmma, for blocks of 64 and 128 in bf16 or fp16.
#pragma once

#include "common/block_sparse.h"
#include "cuda/context.h"

namespace moefuse::cuda::sm90::block_sparse {

// Each returns false, having done nothing, for a step that is better left to the general kernels.
bool try_run(Context& context, const SparseProduct& product);
bool try_run(Context& context, const SparseWeightGrad& grad);

}  // namespace moefuse::cuda::sm90::block_sparse
