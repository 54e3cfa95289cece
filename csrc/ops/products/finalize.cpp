// The grouped product with the routing finalised, and the products of its backward.
#include <tuple>

#include "ops/device.h"
#include "ops/library.h"
#include "ops/products/quantized_weights.h"

namespace moefuse::ops {
namespace {

// A stripe of the output this large stays in L2, beside the operands that stream through it.
constexpr int64_t kStripeBytes = 16 << 20;

// x [M, K] by w [E, K, N], in any mode.
class Operands {
 public:
  const ScalarType type, real;  // of x, and of sums
  int groups, rows, depth, columns;

  Operands(const Tensor& x, const Tensor& w, const OptionalTensor& scale, const OptionalTensor& offset, int64_t width)
      : type(x.scalar_type()), real(real_type(type)), w_(w) {
    const Argument anchor("x", x);
    anchor.has_rank(2, "[M, K]");
    check_limit("x", "rows", x.size(0), kMaxWidth);
    check_limit("x", "columns", x.size(1), type == ScalarType::Char ? kMaxIntegerDepth : kMaxWidth);
    if (type == ScalarType::Char) {
      quantized_.emplace(QuantizedArgument::Names{"w", "scale", "offset"}, w, scale, offset, x.size(1), width, anchor);
    } else if (!is_float(w.scalar_type())) {
      MOEFUSE_REQUIRE(type == ScalarType::BFloat16 || type == ScalarType::Half,
                      "x must be int8, bfloat16 or float16 for quantised w, but is ", describe(type));
      quantized_.emplace(QuantizedArgument::Names{"w", "antiquant_scale", "antiquant_offset"}, w, scale, offset,
                         x.size(1), width, anchor);
    } else {
      anchor.is_computable();
      Argument("w", w).has_rank(3, "[E, K, N]").has_type(type, " like x").is_with(anchor);
      Argument("w", w).has_shape({w.size(0), x.size(1), width}, "[E, K, N], with the K of x");
      check_limit("w", "experts", w.size(0), kMaxExperts);
      check_limit("w", "columns", width, kMaxWidth);
    }
    groups = w.size(0), rows = x.size(0), depth = x.size(1), columns = width;
  }

  // Calls `body` with the product of `any_a`, in the type of x, and each group's matrix or its transpose.
  template <class Body>
  void with_product(const Tensor& any_a, const Tensor& ends, bool transposed, Body body) {
    const Tensor a = as_rows(any_a, type);
    if (quantized_) return body(quantized_->product(a, rows, indices(ends), is_float(type) ? type : real, transposed));
    const Tensor w = as_matrices(w_, type);
    body(Product{{dtype_of(type),
                 Split::kRows,
                 groups,
                 rows,
                 transposed ? columns : depth,
                 {transposed ? depth : columns},
                 indices(ends),
                 keeping_rows(a)},
                 transposed ? keeping_rows(w) : keeping_columns(w)});
  }

 private:
  Tensor w_;
  std::optional<QuantizedArgument> quantized_;
};

// `scale` and `offset` are the antiquant pair unless x is int8. With `order`, the additions have a fixed order.
std::tuple<Tensor, Tensor> finalize(Tensor x, Tensor w, Tensor group_list, OptionalTensor bias,
                                    OptionalTensor pertoken_scale, OptionalTensor shared_input, OptionalTensor logit,
                                    OptionalTensor row_index, OptionalTensor order, OptionalTensor scale,
                                    OptionalTensor offset, int64_t width, double shared_weight, int64_t shared_offset,
                                    int64_t group_list_type, int64_t expected_rows, int64_t output_bs) {
  Operands operands(x, w, scale, offset, width);
  const int groups = operands.groups, rows = operands.rows, columns = operands.columns;
  const ScalarType real = operands.real;
  const Argument anchor("x", x);
  MOEFUSE_REQUIRE(group_list_type == 0 || group_list_type == 1,
                  "group_list_type must be 1 (counts) or 0 (running totals), but is ", group_list_type);
  MOEFUSE_REQUIRE(within(output_bs, kMaxWidth + 1), "output_bs must be from 0 to ", kMaxWidth, ", but is ", output_bs);
  const int out_rows = output_bs > 0 ? output_bs : rows;
  Argument("group_list", group_list).is_index().has_shape({groups}, "[E]").is_with(anchor);
  if (bias) Argument("bias", *bias).is_float().has_shape({groups, columns}, "[E, N]").is_with(anchor);
  if (pertoken_scale) Argument("pertoken_scale", *pertoken_scale).is_float().has_shape({rows}, "[M]").is_with(anchor);
  if (logit) Argument("logit", *logit).is_float().has_shape({rows}, "[M]").is_with(anchor);
  if (row_index) Argument("row_index", *row_index).is_index().has_shape({rows}, "[M]").is_with(anchor);
  if (order) Argument("order", *order).has_type(ScalarType::Long, "").has_shape({rows}, "[M]").is_with(anchor);
  if (shared_input) {
    const Argument shared("shared_input", *shared_input);
    shared.is_float().has_rank(2, "[S, N]").is_with(anchor);
    const int64_t height = shared_input->size(0);
    shared.has_shape({height, columns}, "[S, N]");
    MOEFUSE_REQUIRE(shared_offset >= 0 && shared_offset <= out_rows - height, "shared_input_offset must place the ",
                    height, " rows of shared_input within the result's ", out_rows, ", but is ", shared_offset);
  }

  Device device(x);
  group_list = as_dense(group_list), row_index = as_dense(row_index), order = as_dense(order);
  bias = as_dense(bias, real), pertoken_scale = as_dense(pertoken_scale, real), logit = as_dense(logit, real);
  shared_input = as_dense(shared_input);
  const Tensor out = empty(x, {out_rows, columns}, real), ends = empty(x, {groups}, ScalarType::Int);
  const GroupList list = {indices(group_list), group_list_type == 1, groups, rows};

  // Starts `start.out`, and adds the product's rows onto it.
  const auto add_rows = [&](const StartOutput& start, Indices destinations) {
    device.run(start);
    const Finalize epilogue = {start.out.data,          start.rows,     start.width,  list.groups, destinations,
                               data_of(pertoken_scale), data_of(logit), data_of(bias)};
    operands.with_product(x, ends, false, [&](auto product) {
      if constexpr (std::is_same_v<decltype(product), QuantizedProduct>) {
        if (expected_rows > 0) product.expected_rows = std::min(expected_rows, kMaxRows);
      }
      if (destinations.data) product.stripe = kStripeBytes / sizeof(float) / std::max(start.rows, 1);
      device.run(product, epilogue);
    });
  };

  StartOutput start = {list, static_cast<int32_t*>(ends.data_ptr()), floats(out), out_rows, columns};
  if (shared_input) {
    start.shared = floats(shared_input);
    start.shared_rows = shared_input->size(0);
    start.shared_offset = shared_offset;
    start.shared_weight = shared_weight;
  }
  if (!order || !row_index) {
    add_rows(start, row_index ? indices(*row_index) : Indices{});
    return {out, ends};
  }
  // To fix the order of the additions, each row first gets a place of its own.
  const Tensor terms = empty(x, {rows, columns}, real);
  add_rows({list, start.ends, floats(terms), rows, columns}, {});
  start.terms = floats(terms);
  start.row_index = indices(*row_index);
  start.order = static_cast<const int64_t*>(order->data_ptr());
  device.run(start);
  return {out, ends};
}

// With g[m] = grad[sources[m]], which must meet zeros in x if there is no such row, returns those of the following that
// are wanted: g[m] x w[e]^T, and each group's sums of x[m]^T g[m] and of logit[m] g[m]. The others have no elements.
std::tuple<Tensor, Tensor, Tensor> finalize_backward(Tensor grad, Tensor x, Tensor w, Tensor ends, Tensor sources,
                                                     Tensor logit, OptionalTensor scale, OptionalTensor offset,
                                                     bool for_x, bool for_w, bool for_bias) {
  const Argument anchor("x", x);
  anchor.is_computable();
  Argument("grad", grad).is_computable().has_rank(2, "[B, N]").is_with(anchor);
  Operands operands(x, w, scale, offset, grad.size(1));
  const int groups = operands.groups, rows = operands.rows, depth = operands.depth, columns = operands.columns;
  const ScalarType type = operands.type, real = operands.real;
  if (for_w) Argument("w", w).is_float();
  Argument("ends", ends).is_index().has_shape({groups}, "[E]").is_with(anchor);
  Argument("sources", sources).has_type(ScalarType::Int, "").has_shape({rows}, "[M]").is_with(anchor);
  Argument("logit", logit).is_float().has_shape({rows}, "[M]").is_with(anchor);
  check_limit("grad", "rows", grad.size(0), kMaxWidth);

  Device device(x);
  ends = as_dense(ends), sources = as_dense(sources);
  const Gather gather = {static_cast<const int32_t*>(sources.data_ptr()), static_cast<int>(grad.size(0))};
  const Tensor d_x = empty(x, for_x ? sizes_of(x) : Sizes{0}, type);
  const Tensor d_w = for_w ? empty_matrices(x, sizes_of(w), type, is_transposed(w)) : empty(x, {0}, type);
  const Tensor d_bias = empty(x, for_bias ? Sizes{groups, columns} : Sizes{0}, real);
  if (for_bias) {
    const Tensor dout = as_rows(grad, grad.scalar_type()), weights = as_dense(logit, real);
    device.run(GroupSum{groups, rows, columns, indices(ends), floats(dout), dout.stride(0), floats(d_bias), gather,
                        weights.data_ptr()});
  }
  if (for_x || for_w) grad = as_rows(grad, type);
  if (for_x) {
    operands.with_product(grad, ends, true, [&](auto product) {
      product.gather = gather;
      product.zero_rest = true;
      device.run(product, Store::dense(floats(d_x), product));
    });
  }
  if (for_w) {
    x = as_rows(x, type);
    const Product product = {{dtype_of(type),        Split::kDepth,      groups, columns, rows, {depth}, indices(ends),
                             keeping_columns(grad), gather}, keeping_columns(x)};
    device.run(product, Store::dense(floats(d_w), product, !is_transposed(w)));
  }
  return {d_x, d_w, d_bias};
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_finalize(Tensor x, Tensor w, Tensor group_list, Tensor? bias, Tensor? pertoken_scale, Tensor? shared_input, "
      "Tensor? logit, Tensor? row_index, Tensor? order, Tensor? scale, Tensor? offset, SymInt width, "
      "float shared_input_weight, SymInt shared_input_offset, int group_list_type, SymInt expected_rows, "
      "SymInt output_bs) -> (Tensor out, Tensor ends)");
  library.def(
      "_finalize_backward(Tensor grad, Tensor x, Tensor w, Tensor ends, Tensor sources, Tensor logit, Tensor? scale, "
      "Tensor? offset, bool for_x, bool for_w, bool for_bias) -> (Tensor, Tensor, Tensor)");
}

MOEFUSE_KERNELS(library) {
  library.impl("_finalize", TORCH_BOX(&finalize));
  library.impl("_finalize_backward", TORCH_BOX(&finalize_backward));
}

}  // namespace moefuse::ops
