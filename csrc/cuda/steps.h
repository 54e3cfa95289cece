// The steps that operators are made of, on CUDA. cpu/steps.h has the same ones.
#pragma once

#include "common/block_sparse.h"
#include "common/epilogue/all.h"
#include "common/exchange.h"
#include "common/finish.h"
#include "common/formats/packed.h"
#include "common/fp8.h"
#include "common/low_rank.h"
#include "common/output.h"
#include "common/quantized.h"
#include "common/quantizers.h"
#include "common/router.h"
#include "common/routing.h"
#include "common/softmax_grad.h"
#include "cuda/context.h"

namespace moefuse::cuda {

void run(Context& context, const Product& product, const AnyEpilogue& epilogue);
void run(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue);
void run(Context& context, const Fp8Product& product, const AnyEpilogue& epilogue);
void run(Context& context, const SummedProduct& product, const AnyEpilogue& epilogue);
// Returns false unless a kernel takes it, and is faster than decoding to scratch.
bool try_run(Context& context, const PackedProduct& product, const AnyEpilogue& epilogue);
// Returns false for ranks and widths that are left to the GEMMs.
bool try_run(Context& context, const LowRank& products);

void run(Context& context, const CopyEnds& copy);
void run(Context& context, const FillGaps& fill);
void run(Context& context, const Decode& decode);
void run(Context& context, const CastRows& cast);
void run(Context& context, const CastMatrices& cast);
void run(Context& context, const ListPanels& list);
void run(Context& context, const CastSlots& cast);
void run(Context& context, const TransposeCodes& transpose);

void run(Context& context, const Sort& sort);
void run(Context& context, const Combine& combine);
void run(Context& context, const SortWeights& sort);
void run(Context& context, const SortRows& sort);
void run(Context& context, const WeightGrad& grad);
void run(Context& context, const GroupSum& sum);
void run(Context& context, const StartOutput& start);
void run(Context& context, const QuantizeRows& quantize);
void run(Context& context, const Measure& measure);

void run(Context& context, const KeyCopies& key);
void run(Context& context, const ListCopies& list);
void run(Context& context, const SpreadCopies& spread);
void run(Context& context, const OpenMessage& open);
void run(Context& context, const SumCopies& sum);

void run(Context& context, const Route& route);
void run(Context& context, const RouteGrad& grad);
void run(Context& context, const CountExperts& count);
void run(Context& context, const RouterLoss& loss);
void run(Context& context, const RouterLossGrad& grad);
void run(Context& context, const SoftmaxGrad& args);

void run(Context& context, const SparseProduct& product);
void run(Context& context, const SparseWeightGrad& args);

}  // namespace moefuse::cuda
