// The back ends for each kind of product, best first.
#include "cuda/launch.cuh"
#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm.h"
#include "cuda/sm90/quantized/gemm.h"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

// Integer inputs need a 16-bit type only for what is rounded to it.
bool suits_tensor_cores(const Product& product, const AnyEpilogue&) { return size_of(product.dtype) <= 4; }
bool suits_tensor_cores(const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  return size_of(product.dtype) == 2 || (product.integer && std::holds_alternative<Finalize>(epilogue));
}

// Each `try_` function runs the product and returns null, or says why not.
#ifdef MOEFUSE_WITH_SM90
const char* try_hopper(Context& context, const Product& product, const AnyEpilogue& epilogue) {
  if (!takes_whole_chunks(epilogue) || !sm90::can_load(product))
    return "the tuned kernel needs widths that are multiples of 8";
  with_half_type(product.dtype, [&](auto type) { sm90::multiply<decltype(type)>(context, product, epilogue); });
  return nullptr;
}

const char* try_hopper(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  if (product.depth == 0 || product.groups == 0) {  // A tensor map cannot be empty, and there is little to do.
    portable::multiply_plainly(context, product, epilogue);
    return nullptr;
  }
  if (!suits_tensor_cores(product, epilogue)) return "the tuned kernel for quantised weights needs bfloat16 or float16";
  const auto takes_packs = [](const auto& each) { return each.takes_packs_of(sm90::quantized::kPack); };
  if (!std::visit(takes_packs, epilogue) || !sm90::quantized::can_load(product))
    return "the tuned kernel for quantised weights needs widths that are multiples of 16";
  sm90::quantized::multiply(context, product, epilogue);
  return nullptr;
}
#else
template <class AnyProduct, class Epilogues>
const char* try_hopper(Context&, const AnyProduct&, const Epilogues&) {
  return "this build has no Hopper kernels; reinstall with 9.0 in TORCH_CUDA_ARCH_LIST";
}
#endif

template <class AnyProduct, class Epilogues>
const char* try_portable(Context& context, const AnyProduct& product, const Epilogues& epilogue) {
  if (!suits_tensor_cores(product, epilogue)) return "the tensor cores need bfloat16 or float16";
  if (!takes_whole_chunks(epilogue) || !portable::can_load(product, epilogue))
    return "the tensor cores need widths that are multiples of 8";
  portable::multiply(context, product, epilogue);
  return nullptr;
}

// The user hears only why the GPU's best kernel was missed.
template <class AnyProduct, class Epilogues>
void run_on_best(Context& context, const AnyProduct& product, const Epilogues& epilogue) {
  if (product.is_empty()) return;
  // For fp32 the portable kernel is the best that there is.
  const bool on_hopper =
      context.gpu().capability == 90 && !(std::is_same_v<AnyProduct, Product> && size_of(product.dtype) > 2);
  if (on_hopper) {
    const char* reason = try_hopper(context, product, epilogue);
    if (!reason) return;
    context.note_slow_path(reason);
  }
  const char* reason = try_portable(context, product, epilogue);
  if (!reason) return;
  if (!on_hopper) context.note_slow_path(reason);
  portable::multiply_plainly(context, product, epilogue);
}

}  // namespace

void run(Context& context, const Product& product, const AnyEpilogue& epilogue) {
  run_on_best(context, product, epilogue);
}

void run(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  if (product.columns.halves || (product.transposed && !std::holds_alternative<Store>(epilogue)))
    throw std::logic_error("moefuse: the kernels for integer weights were not built for this product");
  run_on_best(context, product, epilogue);
}

}  // namespace moefuse::cuda
