#include "cuda/sm90/dispatch.cuh"

namespace moefuse::cuda::sm90 {

void multiply_and_store_fp32(Context& context, const Product& product, const Store& epilogue) {
  with_half_type(product.dtype,
                 [&](auto type) { multiply_and_store<decltype(type), float>(context, product, epilogue); });
}

}  // namespace moefuse::cuda::sm90
