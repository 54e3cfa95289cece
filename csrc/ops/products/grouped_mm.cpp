// Grouped products in their four forms, and the sum by groups that is a bias's gradient.
#include "ops/device.h"
#include "ops/library.h"
#include "ops/products/grouped.h"

namespace moefuse::ops {
namespace {

void check_arguments(const Factors& factors, const OptionalTensor& bias, ScalarType out_type) {
  factors.check();
  MOEFUSE_REQUIRE(factors.offs || factors.a.dim() == 3, "offs is required unless mat_a and mat_b both have three axes");
  const ScalarType type = factors.a.scalar_type();
  MOEFUSE_REQUIRE(out_type == type || out_type == ScalarType::Float, "out_dtype must be the operands' ", describe(type),
                  " or float32, but is ", describe(out_type));
  if (!bias) return;
  MOEFUSE_REQUIRE(!factors.splits_columns(), "bias must be None when offs splits the columns of mat_b");
  Argument("bias", *bias)
      .has_type(type, " like mat_a")
      .has_shape({factors.groups(), factors.columns()}, "[E, N]")
      .is_with(Argument("mat_a", factors.a));
}

// Any form but the one that splits the columns.
Tensor multiply(const Factors& any_factors, const OptionalTensor& any_bias, ScalarType out_type) {
  Device device(any_factors.a);
  const Factors factors = any_factors.readable(any_factors.a.scalar_type());
  const OptionalTensor bias = as_dense(any_bias);
  Product product = factors.product();
  product.bias = data_of(bias);
  const Tensor out = empty(factors.a, factors.result_sizes(), out_type);
  device.run(product, Store::dense(floats(out), product));
  return out;
}

Tensor grouped_mm(Tensor a, Tensor b, OptionalTensor offs, OptionalTensor bias, std::optional<ScalarType> out_dtype) {
  const Factors factors = {a, b, offs};
  const ScalarType out_type = out_dtype.value_or(a.scalar_type());
  check_arguments(factors, bias, out_type);
  if (!factors.splits_columns()) return multiply(factors, bias, out_type);
  return as_dense(swap_last_axes(multiply(factors.transposed(), std::nullopt, out_type)));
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
