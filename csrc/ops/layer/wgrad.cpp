#include "ops/layer/wgrad.h"

namespace moefuse::ops {

GradientTarget::GradientTarget(const Tensor& leaf, ScalarType type, const OptionalTensor& main_grad)
    : main_grad_(main_grad),
      result_(main_grad ? empty(leaf, {0}, type)
                        : empty_matrices(leaf, sizes_of(leaf), leaf.scalar_type() == type ? type : real_type(type),
                                         is_transposed(leaf))) {}

AnyEpilogue GradientTarget::epilogue(const Problem& product, bool flipped) const {
  const Tensor& out = main_grad_ ? *main_grad_ : result_;
  DenseResult result = DenseResult::of(product, floats(out), is_transposed(out) != flipped);
  result.group_stride = out.stride(0);
  if (main_grad_) return Addmm{result, result.data};
  // A result wider than the operands is not rounded on its way, which is the other epilogue's job.
  return result.data.dtype == product.dtype ? AnyEpilogue(Store{result}) : Addmm{result};
}

void check_main_grad(const char* name, const Tensor& buffer, const Tensor& weights, ScalarType type) {
  Argument(name, buffer)
      .has_type(real_type(type), "")
      .has_shape(sizes_of(weights), "[E, out, in], like its weight")
      .is_with(Argument("its weight", weights));
  MOEFUSE_REQUIRE(has_dense_matrices(buffer), name,
                  " must be contiguous, by rows or by columns, and start on 16 bytes, but has strides ",
                  describe(buffer.strides().vec()), " and starts ", reinterpret_cast<uintptr_t>(buffer.data_ptr()) % 16,
                  " bytes past them");
}

Tensor Wgrad::into(const GradientTarget& target, bool flipped, int first, int columns) const {
  if (fp8_) {
    const Fp8Product product = fp8_->product(first, columns);  // The slots' side is its left factor.
    rows_.device.run(product, target.epilogue(product.pairs, !flipped));
  } else {
    Product product = rows_.over(tokens_, slots_);
    product.b.data = advance<const char>(product.b.data, int64_t{first} * size_of(product.dtype));
    product.columns.count = columns;
    rows_.device.run(product, target.epilogue(product, flipped));
  }
  return target.result();
}

}  // namespace moefuse::ops
