// A launch's parameters.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

inline Major major_of(const Operand& operand) { return operand.depth_stride == 1 ? Major::kDepth : Major::kOuter; }

struct Launch {
  Params params;
  Shape shape;
};

// Tiles have at most `widest` slabs.
Launch prepare(Context& context, const Product& product, int widest);
Launch prepare(Context& context, const PackedProduct& product, int widest);
Launch prepare(Context& context, const Fp8Product& product, int widest);

}  // namespace moefuse::cuda::sm90
