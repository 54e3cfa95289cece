#include "ops/products/grouped.h"

namespace moefuse::ops {

void check_offsets(const Tensor& offs, const Argument& anchor) {
  Argument("offs", offs).is_index().has_rank(1, "[E]").is_with(anchor);
  check_limit("offs", "groups", offs.size(0), kMaxExperts);
}

void Factors::check() const {
  const Argument mat_a("mat_a", a), mat_b("mat_b", b);
  MOEFUSE_REQUIRE(a.dim() == 2 || a.dim() == 3, "mat_a must have shape [M, K] or [E, M, K], but has ",
                  describe_shape(a));
  MOEFUSE_REQUIRE(b.dim() == 2 || b.dim() == 3, "mat_b must have shape [K, N] or [E, K, N], but has ",
                  describe_shape(b));
  mat_a.is_computable();
  mat_b.has_type(a.scalar_type(), " like mat_a").is_with(mat_a);

  MOEFUSE_REQUIRE(!offs || a.dim() == 2 || b.dim() == 2, "offs must be None when mat_a and mat_b both have three axes");
  MOEFUSE_REQUIRE(offs || a.dim() == b.dim(), "offs is required when only one of mat_a and mat_b has three axes");
  b.dim() == 3 ? mat_b.has_shape({groups(), depth(), columns()}, "[E, K, N], with mat_a's K")
               : mat_b.has_shape({depth(), columns()}, "[K, N], with mat_a's K");
  if (offs) {
    check_offsets(*offs, mat_a);
    Argument("offs", *offs).has_shape({groups()}, "[E]");
  }
  check_limit(a.dim() == 3 ? "mat_a" : "mat_b", "groups", groups(), kMaxExperts);
  check_limit("mat_a", "rows", rows(), kMaxWidth);
  check_limit("mat_a", "columns", depth(), kMaxWidth);
  check_limit("mat_b", "columns", columns(), kMaxWidth);
}

Sizes Factors::result_sizes() const {
  const bool stacked = a.dim() == b.dim() && (offs || a.dim() == 3);
  return stacked ? Sizes{groups(), rows(), columns()} : Sizes{rows(), columns()};
}

Product Factors::product() const {
  Product product{};
  product.dtype = dtype_of(a.scalar_type());
  product.split = !offs ? Split::kNone : splits_rows() ? Split::kRows : Split::kDepth;
  product.groups = groups();
  product.rows = rows();
  product.depth = depth();
  product.columns.count = columns();
  if (offs) product.ends = indices(*offs);
  product.a = keeping_rows(a);
  product.b = keeping_columns(b);
  product.zero_rest = splits_rows();
  return product;
}

}  // namespace moefuse::ops
