// From tensors to what the steps take: new tensors, copies where a layout will not do, and plain pointers.
#pragma once

#include "common/product.h"
#include "ops/check.h"

namespace moefuse::ops {

// Uninitialised and contiguous, on the device of `with`.
Tensor empty(const Tensor& with, const Sizes& sizes, ScalarType type);

// The same, but with each matrix stored column by column if `transposed`.
Tensor empty_matrices(const Tensor& with, const Sizes& sizes, ScalarType type, bool transposed);

bool is_transposed(const Tensor& matrices);
bool is_dense(const Tensor& tensor);  // contiguous, on 16 bytes

// Whether each matrix is contiguous, by rows or by columns, on 16 bytes and clear of the next.
bool has_dense_matrices(const Tensor& matrices);
bool have_same_strides(const Tensor& first, const Tensor& second);

Tensor swap_last_axes(const Tensor& matrices);

// Each of these returns the tensor itself if it will do, and otherwise one copy, converted to `type` on the way.
Tensor as_dense(const Tensor& tensor, ScalarType type);
Tensor as_dense(const Tensor& tensor);
OptionalTensor as_dense(const OptionalTensor& tensor, ScalarType type);
OptionalTensor as_dense(const OptionalTensor& tensor);
Tensor as_matrices(const Tensor& tensor, ScalarType type);  // a product's operand, in either storage order
Tensor as_matrices(const Tensor& tensor, ScalarType type, bool transposed);  // in this storage order
Tensor as_rows(const Tensor& tensor, ScalarType type);  // [..., width] as an operand [rows, width], by rows

// The product of all sizes but the last.
int64_t count_rows(const Tensor& tensor);

// The type in which sums of `type` are kept.
inline ScalarType real_type(ScalarType type) { return type == ScalarType::Double ? type : ScalarType::Float; }

DType dtype_of(ScalarType type);

inline void* data_of(const OptionalTensor& tensor) { return tensor ? tensor->data_ptr() : nullptr; }

inline Floats floats(const OptionalTensor& tensor) {
  return tensor ? Floats{tensor->data_ptr(), dtype_of(tensor->scalar_type())} : Floats{};
}

inline Indices indices(const Tensor& tensor) { return {tensor.data_ptr(), tensor.scalar_type() == ScalarType::Long}; }

// A matrix or a stack of them as a factor, by which of its two axes the result keeps.
Operand keeping_rows(const Tensor& matrices);
Operand keeping_columns(const Tensor& matrices);

}  // namespace moefuse::ops
