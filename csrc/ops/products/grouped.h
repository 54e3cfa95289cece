// What the grouped products share: the checks of their operands, and the way from operands to a `Product`.
#pragma once

#include "ops/tensors.h"

namespace moefuse::ops {

// The operands of a grouped product, in any of its forms. Two matrices without `offs` are one group.
struct Factors {
  Tensor a, b;
  OptionalTensor offs;

  // Raises on a wrong operand. Everything below needs this to have passed.
  void check() const;

  bool splits_rows() const { return a.dim() < b.dim(); }
  bool splits_columns() const { return a.dim() > b.dim(); }
  int64_t groups() const { return a.dim() == 3 ? a.size(0) : b.dim() == 3 ? b.size(0) : offs ? offs->numel() : 1; }
  int64_t rows() const { return a.size(a.dim() - 2); }
  int64_t depth() const { return a.size(a.dim() - 1); }
  int64_t columns() const { return b.size(b.dim() - 1); }
  Sizes result_sizes() const;

  // The factors of the transposed result. Kernels do not split columns: they split the rows of this.
  Factors transposed() const { return {swap_last_axes(b), swap_last_axes(a), offs}; }

  // The same in `type`, and copied where kernels could not read them.
  Factors readable(ScalarType type) const { return {as_matrices(a, type), as_matrices(b, type), as_dense(offs)}; }

  // Points into these factors, which must be readable.
  Product product() const;
};

void check_offsets(const Tensor& offs, const Argument& anchor);

}  // namespace moefuse::ops
