#include "cuda/sm90/dispatch.cuh"

namespace moefuse::cuda::sm90 {

void multiply(Context& context, const Product& product, const Addmm& epilogue) {
  multiply_any_layout(context, product, epilogue);
}

}  // namespace moefuse::cuda::sm90
