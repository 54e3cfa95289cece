// Chooses between the Hopper GEMM and the portable one.
#include "common/overrides.h"
#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm.h"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

// Runs the product on the Hopper kernel and returns null, or says why not.
template <class Epilogue>
const char* try_tuned([[maybe_unused]] Context& context, [[maybe_unused]] const Product& product,
                      [[maybe_unused]] const Epilogue& epilogue) {
  if (context.gpu().capability != 90) return "the tuned kernel needs a Hopper GPU";
#ifdef MOEFUSE_WITH_SM90
  if (size_of(product.dtype) != 2) return "the tuned kernel needs bfloat16 or float16";
  if (!epilogue.takes_packs_of(8) || !sm90::can_load(product))
    return "the tuned kernel needs widths that are multiples of 8";
  sm90::multiply(context, product, epilogue);
  return nullptr;
#else
  return "this build has no Hopper kernels; reinstall with 9.0 in TORCH_CUDA_ARCH_LIST";
#endif
}

}  // namespace

template <class Epilogue>
void run(Context& context, const Product& product, const Epilogue& epilogue) {
  if (product.rows == 0 || product.columns.count == 0 || (product.groups == 0 && !product.zero_rest)) return;
  if (!overrides().portable) {
    const char* reason = try_tuned(context, product, epilogue);
    if (!reason) return;
    context.note_slow_path(reason);
  }
  portable::multiply(context, product, epilogue);
}

template void run(Context&, const Product&, const Store&);
template void run(Context&, const Product&, const Addmm&);
template void run(Context&, const Product&, const Activate&);
template void run(Context&, const Product&, const ActivateGrad&);

}  // namespace moefuse::cuda
