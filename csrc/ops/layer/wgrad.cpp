#include "ops/layer/wgrad.h"

#include "ops/layer/torch_products.h"

namespace moefuse::ops {

GradientTarget::GradientTarget(const Tensor& leaf, ScalarType type, const OptionalTensor& main_grad)
    : main_grad_(main_grad),
      result_(main_grad ? empty(leaf, {0}, type)
                        : empty_matrices(leaf, sizes_of(leaf), leaf.scalar_type() == type ? type : real_type(type),
                                         is_transposed(leaf))) {}

AnyEpilogue GradientTarget::epilogue(const Problem& product, bool flipped, int first_row) const {
  const Tensor& out = main_grad_ ? *main_grad_ : result_;
  DenseResult result = DenseResult::of(product, floats(out), is_transposed(out) != flipped);
  result.group_stride = out.stride(0);
  result.data.data =
      advance<char>(result.data.data, int64_t{first_row} * result.row_stride * size_of(result.data.dtype));
  // A result wider than the operands is not rounded on its way.
  if (result.data.dtype != product.dtype) return Addmm{result, main_grad_ ? result.data : Floats{}};
  return main_grad_ ? AnyEpilogue(Accumulate{result}) : Store{result};
}

void check_main_grad(const char* name, const Tensor& buffer, const Tensor& weights, ScalarType type) {
  Argument(name, buffer)
      .has_type(buffer.scalar_type() == type ? type : real_type(type), "")
      .has_shape(sizes_of(weights), "[E, out, in], like its weight")
      .is_with(Argument("its weight", weights));
  MOEFUSE_REQUIRE(has_dense_matrices(buffer), name,
                  " must be contiguous, by rows or by columns, and start on 16 bytes, but has strides ",
                  describe(buffer.strides().vec()), " and starts ", reinterpret_cast<uintptr_t>(buffer.data_ptr()) % 16,
                  " bytes past them");
}

Tensor Wgrad::by_torch(const Tensor& leaf, bool flipped, const Tensor& slots) const {
  const bool slots_first = flipped != is_transposed(leaf);
  const Tensor &left = slots_first ? slots : tokens_.values, &right = slots_first ? tokens_.values : slots;
  Tensor result = torch_product(rows_, swap_last_axes(left), right);
  rows_.device.run(FillGaps{rows_.over({left}, right), result.data_ptr()});
  if (leaf.scalar_type() != result.scalar_type()) result = as_dense(result, real_type(result.scalar_type()));
  return is_transposed(leaf) ? swap_last_axes(result) : result;
}

Tensor Wgrad::into(const Tensor& leaf, const OptionalTensor& main_grad, bool flipped, int first, int columns) const {
  // PyTorch's kernel neither gathers nor adds to a buffer. A 16-bit one is not worth a slower kernel.
  if (rows_.by_torch && !tokens_.gather.index && (!main_grad || main_grad->scalar_type() == rows_.layer.type))
    return by_torch(leaf, flipped, columns_of(slots_, first, columns));
  const GradientTarget target(leaf, rows_.layer.type, main_grad);
  if (fp8_) {
    const Fp8Product product = fp8_->product(first, columns);  // The slots' side is its left factor.
    rows_.device.run(product, target.epilogue(product.pairs, !flipped));
    return target.result();
  }
  const auto product_of = [&](const Input& left) {
    Product product = rows_.over(left, slots_);
    product.b.data = advance<const char>(product.b.data, int64_t{first} * size_of(product.dtype));
    product.columns.count = columns;
    return product;
  };
  const Product whole = product_of(tokens_);
  if (rows_.by_torch || !rows_.is_worth_sorting(tokens_, slots_.size(1))) {
    rows_.device.run(whole, target.epilogue(whole, flipped));
    return target.result();
  }
  // All else that backward holds is at its peak now, so the tokens' columns are sorted a half at a time.
  const int half = round_up(ceil_div(whole.rows, 2), 4 * kSlab);
  for (int left = 0; left < whole.rows; left += half) {
    const Input part = {columns_of(tokens_.values, left, std::min(half, whole.rows - left)), tokens_.gather};
    const Input sorted = rows_.sorted(part);
    rows_.device.run(product_of(sorted), target.epilogue(whole, flipped, left));
  }
  return target.result();
}

}  // namespace moefuse::ops
