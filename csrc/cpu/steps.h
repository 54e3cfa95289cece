// The steps that operators are made of, on CPU. cuda/steps.h has the same ones.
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

namespace moefuse::cpu {

template <class Epilogue>
void run(const Product& product, const Epilogue& epilogue);
template <class Epilogue>
void run(const QuantizedProduct& product, const Epilogue& epilogue);

void run(const Sort& sort);
void run(const Combine& combine);
void run(const SortWeights& sort);
void run(const WeightGrad& grad);
void run(const GroupSum& sum);
void run(const StartOutput& start);
void run(const QuantizeRows& quantize);
void run(const Measure& measure);

void run(const Route& route);
void run(const RouteGrad& grad);
void run(const CountExperts& count);
void run(const RouterLoss& loss);
void run(const RouterLossGrad& grad);
void run(const SoftmaxGrad& args);

void run(const SparseProduct& product);
void run(const SparseWeightGrad& args);

}  // namespace moefuse::cpu
