// Grouped products in their four forms, and the sum by groups that is a bias's gradient.
#include <torch/csrc/stable/ops.h>

#include "ops/device.h"
#include "ops/library.h"
#include "ops/tensors.h"

namespace moefuse::ops {
namespace {

Tensor swap_last_axes(const Tensor& tensor) { return torch::stable::transpose(tensor, -2, -1); }

void check_offsets(const Tensor& offs, const Argument& anchor) {
  Argument("offs", offs).is_index().has_rank(1, "[E]").is_with(anchor);
  check_limit("offs", "groups", offs.size(0), kMaxExperts);
}

void check_arguments(const Tensor& a, const Tensor& b, const OptionalTensor& offs, const OptionalTensor& bias,
                     ScalarType out_type) {
  const Argument mat_a("mat_a", a), mat_b("mat_b", b);
  MOEFUSE_REQUIRE(a.dim() == 2 || a.dim() == 3, "mat_a must have shape [M, K] or [E, M, K], but has ",
                  describe_shape(a));
  MOEFUSE_REQUIRE(b.dim() == 2 || b.dim() == 3, "mat_b must have shape [K, N] or [E, K, N], but has ",
                  describe_shape(b));
  const ScalarType type = a.scalar_type();
  mat_a.is_computable();
  mat_b.has_type(type, " like mat_a").is_with(mat_a);
  MOEFUSE_REQUIRE(out_type == type || out_type == ScalarType::Float, "out_dtype must be the operands' ", describe(type),
                  " or float32, but is ", describe(out_type));

  const bool batched = a.dim() == 3 && b.dim() == 3;
  MOEFUSE_REQUIRE(offs.has_value() != batched, batched
                                                   ? "offs must be None when mat_a and mat_b both have three axes"
                                                   : "offs is required unless mat_a and mat_b both have three axes");
  const int64_t groups = a.dim() == 3 ? a.size(0) : b.dim() == 3 ? b.size(0) : offs->numel();
  const int64_t rows = a.size(a.dim() - 2), depth = a.size(a.dim() - 1), columns = b.size(b.dim() - 1);
  b.dim() == 3 ? mat_b.has_shape({groups, depth, columns}, "[E, K, N], with mat_a's K,")
               : mat_b.has_shape({depth, columns}, "[K, N], with mat_a's K,");
  if (offs) {
    check_offsets(*offs, mat_a);
    Argument("offs", *offs).has_shape({groups}, "[E]");
  }
  if (bias) {
    MOEFUSE_REQUIRE(a.dim() == 2 || batched, "bias must be None when offs splits the columns of mat_b");
    Argument("bias", *bias).has_type(type, " like mat_a").has_shape({groups, columns}, "[E, N]").is_with(mat_a);
  }
  check_limit(a.dim() == 3 ? "mat_a" : "mat_b", "groups", groups, kMaxExperts);
  check_limit("mat_a", "rows", rows, kMaxWidth);
  check_limit("mat_a", "columns", depth, kMaxWidth);
  check_limit("mat_b", "columns", columns, kMaxWidth);
}

// Any form but the one that splits the columns.
Tensor multiply(const Tensor& mat_a, const Tensor& mat_b, const OptionalTensor& offs, const OptionalTensor& any_bias,
                ScalarType out_type) {
  Device device(mat_a);
  const ScalarType type = mat_a.scalar_type();
  const Tensor a = as_matrices(mat_a, type), b = as_matrices(mat_b, type);
  const OptionalTensor bias = as_dense(any_bias, type), ends = as_dense(offs);

  Product product{};
  product.dtype = dtype_of(type);
  product.split = !offs ? Split::kNone : b.dim() == 3 ? Split::kRows : Split::kDepth;
  product.groups = offs ? offs->size(0) : a.size(0);
  product.rows = a.size(a.dim() - 2);
  product.depth = a.size(a.dim() - 1);
  product.columns.count = b.size(b.dim() - 1);
  if (ends) product.ends = indices(*ends);
  product.a = keeping_rows(a);
  product.b = keeping_columns(b);
  product.bias = data_of(bias);
  product.zero_rest = product.split == Split::kRows;

  Sizes sizes = {product.rows, product.columns.count};
  if (product.split != Split::kRows) sizes.insert(sizes.begin(), product.groups);
  const Tensor out = empty(a, sizes, out_type);
  device.run(product, Store::dense(floats(out), product));
  return out;
}

Tensor grouped_mm(Tensor a, Tensor b, OptionalTensor offs, OptionalTensor bias, std::optional<ScalarType> out_dtype) {
  const ScalarType out_type = out_dtype.value_or(a.scalar_type());
  check_arguments(a, b, offs, bias, out_type);
  if (a.dim() == 2 || b.dim() == 3) return multiply(a, b, offs, bias, out_type);
  // Splitting the columns is splitting the rows of the transposed product.
  return as_dense(swap_last_axes(multiply(swap_last_axes(b), swap_last_axes(a), offs, std::nullopt, out_type)));
}

Tensor group_sum(Tensor any_rows, Tensor offs, ScalarType out_type) {
  const Argument argument("rows", any_rows);
  argument.is_computable().has_rank(2, "[M, N]");
  check_offsets(offs, argument);
  check_limit("rows", "rows", any_rows.size(0), kMaxWidth);
  check_limit("rows", "columns", any_rows.size(1), kMaxWidth);

  Device device(any_rows);
  const Tensor rows = as_rows(any_rows, any_rows.scalar_type()), ends = as_dense(offs);
  const int groups = ends.size(0), height = rows.size(0), width = rows.size(1);
  const Tensor out = empty(rows, {groups, width}, out_type);
  device.run(GroupSum{groups, height, width, indices(ends), floats(rows), rows.stride(0), floats(out)});
  return out;
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def("_grouped_mm(Tensor mat_a, Tensor mat_b, Tensor? offs, Tensor? bias, ScalarType? out_dtype) -> Tensor");
  library.def("_group_sum(Tensor rows, Tensor offs, ScalarType out_dtype) -> Tensor");
}

MOEFUSE_KERNELS(library) {
  library.impl("_grouped_mm", TORCH_BOX(&grouped_mm));
  library.impl("_group_sum", TORCH_BOX(&group_sum));
}

}  // namespace moefuse::ops
