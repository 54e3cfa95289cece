#include "cuda/sm90/dispatch.cuh"

namespace moefuse::cuda::sm90 {

void multiply(Context& context, const Product& product, const Store& epilogue) {
  if (epilogue.out.dtype == DType::kFloat32) return multiply_and_store_fp32(context, product, epilogue);
  with_half_type(product.dtype,
                 [&](auto type) { multiply_and_store<decltype(type), decltype(type)>(context, product, epilogue); });
}

}  // namespace moefuse::cuda::sm90
