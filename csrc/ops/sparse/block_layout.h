// A block-sparse layout as the primitives receive it, and the activations that go with it.
#pragma once

#include "common/block_plan.h"
#include "ops/tensors.h"

namespace moefuse::ops {

class BlockLayout {
 public:
  // `sizes` are C, K, the number of blocks and their size. Everything must be on the device of `anchor`.
  BlockLayout(const Tensor& tables, const Sizes& sizes, const Argument& anchor);

  int64_t in_features() const { return int64_t{grid_.rows} * grid_.size; }
  int64_t out_features() const { return int64_t{grid_.columns} * grid_.size; }
  int64_t blocks() const { return grid_.blocks; }
  Sizes w_sizes() const { return {grid_.blocks, grid_.size, grid_.size}; }
  BlockPlan plan() const { return grid_.plan(static_cast<const int32_t*>(tables_.data_ptr()), patches_); }

  void check_blocks(const Argument& blocks) const;
  void check_gate(const OptionalTensor& gate) const;

 private:
  BlockGrid grid_;
  int patches_;
  Argument anchor_;
  Tensor tables_;
};

// Where activations have their features: [..., features] or [features, samples].
class FeatureAxis {
 public:
  explicit FeatureAxis(int64_t axis);

  // Returns the number of samples.
  int check(const char* name, const Tensor& activations, int64_t features) const;
  Sizes with_features(const Tensor& activations, int64_t features) const;
  Features features(const Tensor& matrix) const;

 private:
  bool is_last_;
};

// Activations as a matrix that the steps can take: a view if possible, and otherwise a new one with padded rows.
Tensor writable_matrix(const Tensor& activations);
// The same, with their values.
Tensor readable_matrix(const Tensor& activations);

}  // namespace moefuse::ops
