// The casts to FP8.
#pragma once

#include "cuda/steps.h"

namespace moefuse::cuda::sm90 {

void run(Context& context, const CastRows& cast);
void run(Context& context, const CastMatrices& cast);
void run(Context& context, const ListPanels& list);
void run(Context& context, const CastSlots& cast);
void run(Context& context, const TransposeCodes& transpose);

}  // namespace moefuse::cuda::sm90
