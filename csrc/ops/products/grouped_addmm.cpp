// alpha * product + beta * source, with a number and perhaps a value for each row as alpha and as beta.
#include <torch/csrc/stable/ops.h>

#include <array>

#include "ops/device.h"
#include "ops/library.h"
#include "ops/overlap.h"
#include "ops/products/grouped.h"

namespace moefuse::ops {
namespace {

bool is_double(const OptionalTensor& tensor) { return tensor && tensor->scalar_type() == ScalarType::Double; }

struct Scale {
  double number;
  OptionalTensor rows = {};

  void check(const char* name, const Factors& factors) const {
    if (!rows) return;
    const Argument argument(name, *rows);
    if (!rows->is_cpu() || !is_double(rows)) argument.has_type(ScalarType::Float, "");
    Sizes sizes = factors.result_sizes();
    sizes.pop_back();
    argument.has_shape(sizes, sizes.size() == 1 ? "[M]" : "[E, M]").is_with(Argument("mat_a", factors.a));
  }

  Scale readable(ScalarType type) const { return {number, as_dense(rows, real_type(type))}; }
  RowFactor factor() const { return {number, static_cast<float>(number), data_of(rows)}; }

  // By PyTorch's multiplication, and without the number.
  Tensor times_rows_of(const Tensor& matrix) const {
    if (!rows) return matrix;
    using torch::stable::detail::from;
    std::array<StableIValue, 2> stack = {from(matrix), from(torch::stable::unsqueeze(*rows, 1))};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mul", "Tensor", stack.data(), TORCH_ABI_VERSION));
    return torch::stable::detail::to<Tensor>(stack[0]);
  }
};

struct Call {
  Tensor source;
  Factors factors;
  Scale alpha, beta;
  ScalarType out_type;

  void check() const {
    factors.check();
    const Sizes sizes = factors.result_sizes();
    Argument("source", source)
        .is_computable()
        .has_shape(sizes, sizes.size() == 2 ? "[M, N]" : "[E, M, N]")
        .is_with(Argument("mat_a", factors.a));
    alpha.check("alpha", factors);
    beta.check("beta", factors);
    MOEFUSE_REQUIRE(is_float(out_type) && (source.is_cpu() || out_type != ScalarType::Double),
                    "out_dtype must be bfloat16, float16, float32 or, on the CPU, float64, but is ",
                    describe(out_type));
  }

  bool reads_source() const { return beta.number != 0; }
  bool scales_rows() const { return alpha.rows || beta.rows; }

  // The epilogue holds nothing wider than the sums, so anything in fp64 widens the operands too.
  ScalarType product_type() const {
    const bool wide =
        out_type == ScalarType::Double || is_double(source) || is_double(alpha.rows) || is_double(beta.rows);
    return wide ? ScalarType::Double : factors.a.scalar_type();
  }

  // Only without row scales, which would become column scales.
  Call transposed() const { return {swap_last_axes(source), factors.transposed(), alpha, beta, out_type}; }
};

// One kernel, for any form but the one that splits the columns. The result may take the source's memory if `in_place`.
Tensor fused(const Call& call, bool in_place) {
  Device device(call.source);
  const ScalarType type = call.product_type();
  const Factors factors = call.factors.readable(type);
  const Scale alpha = call.alpha.readable(type), beta = call.beta.readable(type);
  const OptionalTensor source = call.reads_source() ? OptionalTensor(as_dense(call.source)) : std::nullopt;
  const Tensor& reusable = source ? *source : call.source;
  const Tensor out = in_place && is_dense(reusable) ? reusable : empty(reusable, sizes_of(reusable), call.out_type);

  const Product product = factors.product();
  device.run(product, Addmm{DenseResult::of(product, floats(out)), floats(source), alpha.factor(), beta.factor(),
                            factors.splits_rows() ? 0 : product.rows});
  return out;
}

// Where the columns are split, the result's rows are the kernel's columns, which the epilogue cannot scale.
Tensor composed(const Call& call) {
  if (call.source.is_cuda()) {
    warn_once(
        "moefuse: where offs splits the columns of mat_b, grouped_addmm applies tensors as alpha and beta in "
        "separate, slower passes");
  }
  const ScalarType real = real_type(call.product_type());
  const Call product_alone = {call.source, call.factors, {call.alpha.number}, {0}, real};
  Tensor product = call.alpha.times_rows_of(swap_last_axes(fused(product_alone.transposed(), false)));
  if (!call.reads_source()) return product;
  // The stable ABI has a subtraction with a factor, but no such addition.
  return torch::stable::subtract(product, call.beta.times_rows_of(as_dense(call.source, real)), -call.beta.number);
}

// The result in whichever layout is cheapest, and perhaps wider than asked for.
Tensor evaluate(const Call& call, bool in_place) {
  const Factors& factors = call.factors;
  if (factors.splits_columns() && call.scales_rows()) return composed(call);
  const bool saves_a_copy = in_place && is_transposed(call.source) && !factors.splits_rows() && !call.scales_rows();
  if (factors.splits_columns() || saves_a_copy) return swap_last_axes(fused(call.transposed(), in_place));
  return fused(call, in_place);
}

Tensor grouped_addmm(Tensor source, Tensor a, Tensor b, OptionalTensor offs, double alpha, OptionalTensor row_alpha,
                     double beta, OptionalTensor row_beta, std::optional<ScalarType> out_dtype) {
  const Call call = {
      source, {a, b, offs}, {alpha, row_alpha}, {beta, row_beta}, out_dtype.value_or(source.scalar_type())};
  call.check();
  return as_dense(evaluate(call, false), call.out_type);
}

void grouped_addmm_in_place(Tensor source, Tensor a, Tensor b, OptionalTensor offs, double alpha,
                            OptionalTensor row_alpha, double beta, OptionalTensor row_beta) {
  const Call call = {source, {a, b, offs}, {alpha, row_alpha}, {beta, row_beta}, source.scalar_type()};
  call.check();
  check_no_self_overlap("source", source);
  check_apart("source", source, "mat_a", a);
  check_apart("source", source, "mat_b", b);
  check_apart("source", source, "offs", offs);
  check_apart("source", source, "alpha", row_alpha);
  check_apart("source", source, "beta", row_beta);
  const Tensor out = evaluate(call, true);
  if (out.data_ptr() != source.data_ptr()) torch::stable::copy_(source, out);
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_grouped_addmm(Tensor source, Tensor mat_a, Tensor mat_b, Tensor? offs, float alpha, Tensor? row_alpha, "
      "float beta, Tensor? row_beta, ScalarType? out_dtype) -> Tensor");
  library.def(
      "_grouped_addmm_(Tensor(a!) source, Tensor mat_a, Tensor mat_b, Tensor? offs, float alpha, Tensor? row_alpha, "
      "float beta, Tensor? row_beta) -> ()");
}

MOEFUSE_KERNELS(library) {
  library.impl("_grouped_addmm", TORCH_BOX(&grouped_addmm));
  library.impl("_grouped_addmm_", TORCH_BOX(&grouped_addmm_in_place));
}

}  // namespace moefuse::ops
