// The choice of kernel for a block-sparse product.
#include <stdexcept>

#include "cuda/steps.h"

namespace moefuse::cuda {

void run(Context&, const SparseProduct&) { throw std::runtime_error("block-sparse products have no CUDA kernel yet"); }

void run(Context&, const SparseWeightGrad&) {
  throw std::runtime_error("block-sparse products have no CUDA kernel yet");
}

}  // namespace moefuse::cuda
