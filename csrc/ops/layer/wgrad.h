// The gradients of stacks of matrices: for each expert, a sum over its rows.
#pragma once

#include "ops/layer/fp8.h"

namespace moefuse::ops {

// Where such a gradient goes: into a new tensor, or onto a trainer's `main_grad` buffer.
class GradientTarget {
 public:
  // A new tensor has the leaf's storage order, and its type too unless that would round the sums twice.
  GradientTarget(const Tensor& leaf, ScalarType type, const OptionalTensor& main_grad = {});

  // For a product that gives the gradient or, if `flipped`, its transpose; or for its rows from `first_row` on.
  AnyEpilogue epilogue(const Problem& product, bool flipped, int first_row = 0) const;

  // With a buffer, it has no elements.
  const Tensor& result() const { return result_; }

 private:
  OptionalTensor main_grad_;
  Tensor result_;
};

// A buffer that would need a copy is refused: the copy would be the full gradient that the buffer is there to avoid.
void check_main_grad(const char* name, const Tensor& buffer, const Tensor& weights, ScalarType type);

// Multiplies `tokens` transposed by columns of `slots`, which has a row for each slot.
class Wgrad {
 public:
  // With `fp8`, it multiplies those casts of the two instead.
  Wgrad(const Rows& rows, const Input& tokens, const Tensor& slots, std::optional<Fp8Wgrad> fp8 = {})
      : rows_(rows), tokens_(tokens), slots_(slots), fp8_(std::move(fp8)) {}

  // The leaf is [E, tokens' width, columns], or if `flipped` [E, columns, tokens' width]. See `GradientTarget`.
  Tensor into(const Tensor& leaf, const OptionalTensor& main_grad, bool flipped, int first, int columns) const;
  Tensor into(const Tensor& leaf, const OptionalTensor& main_grad, bool flipped) const {
    return into(leaf, main_grad, flipped, 0, slots_.size(1));
  }

 private:
  Tensor by_torch(const Tensor& leaf, bool flipped, const Tensor& slots) const;

  const Rows& rows_;
  const Input& tokens_;
  const Tensor& slots_;
  std::optional<Fp8Wgrad> fp8_;
};

}  // namespace moefuse::ops
