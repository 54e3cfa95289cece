// Low-rank adapters. To a product with W + B A, the adapter is only more depth: [x | x A^T] x [W | B]^T.
#pragma once

#include "ops/device.h"
#include "ops/layer/layer.h"

namespace moefuse::ops {

// Forward multiplies rows by each matrix transposed: by A, then B. Backward multiplies by B, then A, as they are.
enum class Pass { kForward, kBackward };

// An adapter's share of a product, in two steps: a thin product with one factor, and an extension with the other.
class LowRankTerm {
 public:
  // Runs the thin product, on the rows that `product` multiplies by `weights`.
  LowRankTerm(Device& device, const Layer& layer, const Product& product, const Tensor& weights, const Adapter& adapter,
              Pass pass);

  // [slots, rank], and zero in skipped rows. Without an adapter the rank is 0.
  const Tensor& thin() const { return thin_; }

  // Valid while this object lives.
  const Extension& extension() const { return extension_; }

 private:
  Tensor thin_;
  OptionalTensor second_;
  Extension extension_;
};

}  // namespace moefuse::ops
