// Chooses among the Hopper GEMM, the portable one and the plain one.
#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm.h"
#include "cuda/sm90/quantized/gemm.h"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

// Runs the product on the Hopper kernel and returns null, or says why not.
template <class AnyProduct, class Epilogue>
const char* try_tuned([[maybe_unused]] Context& context, [[maybe_unused]] const AnyProduct& product,
                      [[maybe_unused]] const Epilogue& epilogue) {
#ifdef MOEFUSE_WITH_SM90
  constexpr const char* kNeedsHalves = "the tuned kernel needs bfloat16 or float16";
  if constexpr (std::is_same_v<AnyProduct, QuantizedProduct>) {
    if (product.depth == 0 || product.groups == 0) {  // A tensor map cannot be empty, and there is little to do.
      portable::multiply_plainly(context, product, epilogue);
      return nullptr;
    }
    if (size_of(product.dtype) != 2 && !(product.integer && std::is_same_v<Epilogue, Finalize>)) return kNeedsHalves;
    if (!epilogue.takes_packs_of(sm90::quantized::kPack) || !sm90::quantized::can_load(product))
      return "the tuned kernel for quantised weights needs widths that are multiples of 16";
    sm90::quantized::multiply(context, product, epilogue);
  } else {
    if (size_of(product.dtype) != 2) return kNeedsHalves;
    if (!epilogue.takes_packs_of(8) || !sm90::can_load(product))
      return "the tuned kernel needs widths that are multiples of 8";
    sm90::multiply(context, product, epilogue);
  }
  return nullptr;
#else
  return "this build has no Hopper kernels; reinstall with 9.0 in TORCH_CUDA_ARCH_LIST";
#endif
}

// The same, for the tensor cores of any GPU.
template <class AnyProduct, class Epilogue>
const char* try_portable(Context& context, const AnyProduct& product, const Epilogue& epilogue) {
  bool suits = size_of(product.dtype) == 2;
  if constexpr (std::is_same_v<AnyProduct, QuantizedProduct>)
    suits |= product.integer && std::is_same_v<Epilogue, Finalize>;
  if (!suits) return "the tensor cores need bfloat16 or float16";
  if (!epilogue.takes_packs_of(portable::kPack<Epilogue>) || !portable::can_load(product, epilogue))
    return "the tensor cores need widths that are multiples of 8";
  portable::multiply(context, product, epilogue);
  return nullptr;
}

// The user hears only why the GPU's best kernel was missed.
template <class AnyProduct, class Epilogue>
void run_on_best(Context& context, const AnyProduct& product, const Epilogue& epilogue) {
  if (product.rows == 0 || product.columns.count == 0 || (product.groups == 0 && !product.zero_rest)) return;
  const bool on_hopper = context.gpu().capability == 90;
  if (on_hopper) {
    const char* reason = try_tuned(context, product, epilogue);
    if (!reason) return;
    context.note_slow_path(reason);
  }
  const char* reason = try_portable(context, product, epilogue);
  if (!reason) return;
  if (!on_hopper) context.note_slow_path(reason);
  portable::multiply_plainly(context, product, epilogue);
}

}  // namespace

template <class Epilogue>
void run(Context& context, const Product& product, const Epilogue& epilogue) {
  run_on_best(context, product, epilogue);
}

template <class Epilogue>
void run(Context& context, const QuantizedProduct& product, const Epilogue& epilogue) {
  run_on_best(context, product, epilogue);
}

template void run(Context&, const QuantizedProduct&, const Store&);
template void run(Context&, const QuantizedProduct&, const Activate&);
template void run(Context&, const QuantizedProduct&, const ActivateGrad&);
template void run(Context&, const QuantizedProduct&, const Finalize&);
template void run(Context&, const Product&, const Store&);
template void run(Context&, const Product&, const Addmm&);
template void run(Context&, const Product&, const Activate&);
template void run(Context&, const Product&, const ActivateGrad&);
template void run(Context&, const Product&, const Finalize&);

}  // namespace moefuse::cuda
