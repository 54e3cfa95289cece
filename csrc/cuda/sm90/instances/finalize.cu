#include "cuda/sm90/dispatch.cuh"

namespace moefuse::cuda::sm90 {

void multiply(Context& context, const Product& product, const Finalize& epilogue) {
  multiply_rows(context, product, epilogue);
}

}  // namespace moefuse::cuda::sm90
