// The steps that operators are made of, on CPU. cuda/steps.h has the same ones.
#pragma once

#include "common/block_sparse.h"
#include "common/epilogue/all.h"
#include "common/exchange.h"
#include "common/finish.h"
#include "common/formats/packed.h"
#include "common/fp8.h"
#include "common/output.h"
#include "common/quantized.h"
#include "common/quantizers.h"
#include "common/router.h"
#include "common/routing.h"
#include "common/softmax_grad.h"

namespace moefuse::cpu {

void run(const Product& product, const AnyEpilogue& epilogue);
void run(const QuantizedProduct& product, const QuantizedEpilogue& epilogue);
void run(const Fp8Product& product, const AnyEpilogue& epilogue);
void run(const SummedProduct& product, const AnyEpilogue& epilogue);

void run(const CopyEnds& copy);
void run(const FillGaps& fill);
void run(const Decode& decode);
void run(const CastRows& cast);
void run(const CastMatrices& cast);
void run(const ListPanels& list);
void run(const CastSlots& cast);
void run(const TransposeCodes& transpose);

void run(const Sort& sort);
void run(const Combine& combine);
void run(const SortWeights& sort);
void run(const SortRows& sort);
void run(const WeightGrad& grad);
void run(const GroupSum& sum);
void run(const StartOutput& start);
void run(const QuantizeRows& quantize);
void run(const Measure& measure);

void run(const KeyCopies& key);
void run(const ListCopies& list);
void run(const SpreadCopies& spread);
void run(const OpenMessage& open);
void run(const SumCopies& sum);

void run(const Route& route);
void run(const RouteGrad& grad);
void run(const CountExperts& count);
void run(const RouterLoss& loss);
void run(const RouterLossGrad& grad);
void run(const SoftmaxGrad& args);

void run(const SparseProduct& product);
void run(const SparseWeightGrad& args);

}  // namespace moefuse::cpu
