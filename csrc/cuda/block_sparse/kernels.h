// The block-sparse kernels that run on every GPU. choose.cu picks among them.
#pragma once

#include "common/block_sparse.h"
#include "cuda/context.h"

namespace moefuse::cuda::block_sparse {

// A strip is this many features of y, and a chunk this many of x.
constexpr int kStrip = 32, kChunk = 32;

// For few samples: a CTA has one line, or one strip of it, and its warps share the line's blocks.
constexpr int kDirectSamples = 32;
void multiply_directly(Context& context, const SparseProduct& product);

// For many: a CTA streams x past a band of strips, one to a warp.
constexpr int kWidestBand = 11;
constexpr int streamed_samples(int element_bytes) { return 256 / element_bytes; }
void multiply_streaming(Context& context, const SparseProduct& product, int band);

void sum_patches(Context& context, const SparseWeightGrad& grad);

}  // namespace moefuse::cuda::block_sparse
