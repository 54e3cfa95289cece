// The steps that operators are made of, on CUDA. cpu/steps.h has the same ones.
#pragma once

#include "common/block_sparse.h"
#include "common/epilogue/activate.h"
#include "common/epilogue/activate_grad.h"
#include "common/epilogue/addmm.h"
#include "common/epilogue/finalize.h"
#include "common/epilogue/store.h"
#include "common/output.h"
#include "common/quantized.h"
#include "common/quantizers.h"
#include "common/router.h"
#include "common/routing.h"
#include "common/softmax_grad.h"
#include "cuda/context.h"

namespace moefuse::cuda {

template <class Epilogue>
void run(Context& context, const Product& product, const Epilogue& epilogue);
template <class Epilogue>
void run(Context& context, const QuantizedProduct& product, const Epilogue& epilogue);

void run(Context& context, const Sort& sort);
void run(Context& context, const Combine& combine);
void run(Context& context, const SortWeights& sort);
void run(Context& context, const WeightGrad& grad);
void run(Context& context, const GroupSum& sum);
void run(Context& context, const StartOutput& start);
void run(Context& context, const QuantizeRows& quantize);
void run(Context& context, const Measure& measure);

void run(Context& context, const Route& route);
void run(Context& context, const RouteGrad& grad);
void run(Context& context, const CountExperts& count);
void run(Context& context, const RouterLoss& loss);
void run(Context& context, const RouterLossGrad& grad);
void run(Context& context, const SoftmaxGrad& args);

void run(Context& context, const SparseProduct& product);
void run(Context& context, const SparseWeightGrad& args);

}  // namespace moefuse::cuda
