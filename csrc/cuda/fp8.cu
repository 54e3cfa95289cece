// The FP8 steps, which only Hopper has.
#include "cuda/launch.cuh"
#include "cuda/sm90/fp8/casts.h"
#include "cuda/sm90/gemm.h"

namespace moefuse::cuda {
namespace {

template <class... Step>
void run_on_hopper([[maybe_unused]] Context& context, [[maybe_unused]] const Step&... step) {
#ifdef MOEFUSE_WITH_SM90
  if (context.gpu().is_tuned()) return sm90::run(context, step...);
#endif
  throw std::runtime_error("precision='fp8' needs a Hopper GPU (H100, H200), and a build with 9.0 in TORCH_CUDA_ARCH_LIST");
}

}  // namespace

void run(Context& context, const Fp8Product& product, const AnyEpilogue& epilogue) { run_on_hopper(context, product, epilogue); }
void run(Context& context, const CastRows& cast) { run_on_hopper(context, cast); }
void run(Context& context, const CastMatrices& cast) { run_on_hopper(context, cast); }
void run(Context& context, const ListPanels& list) { run_on_hopper(context, list); }
void run(Context& context, const CastSlots& cast) { run_on_hopper(context, cast); }
void run(Context& context, const TransposeCodes& transpose) { run_on_hopper(context, transpose); }

}  // namespace moefuse::cuda
