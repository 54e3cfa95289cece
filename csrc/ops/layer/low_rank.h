// LoRA's thin products. It extends a GEMM's K dimension by the rank: [x | x A^T] x [W | B]^T, and likewise in backward.
#pragma once

#include "ops/layer/rows.h"

namespace moefuse::ops {

// One of an adapter's two matrices, with the wide rows that it meets: A with the projection's inputs, and B with the
// gradient of its outputs.
class ThinProducts {
 public:
  static ThinProducts of_a(const Rows& rows, const Input& x, const Adapter& lora) { return {rows, x, lora.a, true}; }
  static ThinProducts of_b(const Rows& rows, const Input& dy, const Adapter& lora) { return {rows, dy, lora.b, false}; }

  // The thin factor x A^T or dy B: [rows, rank], with zeros past the last group. Without an adapter the rank is 0.
  Tensor thin() const { return *run(true, {}).thin; }

  // The matrix's gradient, from the other matrix's thin factor.
  Tensor gradient(const Tensor& partner) const { return *run(false, partner).gradient; }

  struct Results {
    OptionalTensor thin, gradient;
  };

  // Either or both, in one pass over the wide rows. `row_weights` multiply the partner.
  Results run(bool wants_thin, const OptionalTensor& partner, const OptionalTensor& row_weights = {}) const;

 private:
  ThinProducts(const Rows& rows, const Input& wide, const OptionalTensor& matrix, bool is_a)
      : rows_(rows), wide_(wide), matrix_(matrix), is_a_(is_a) {}

  const Rows& rows_;
  const Input& wide_;
  const OptionalTensor& matrix_;
  const bool is_a_;
};

}  // namespace moefuse::ops
