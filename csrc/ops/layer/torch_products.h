// The layer's large products by PyTorch's grouped GEMM, for GPUs where it has a native kernel and moefuse has none.
#pragma once

#include "ops/layer/rows.h"

namespace moefuse::ops {

bool takes_torch_products(const Device& device, const Layer& layer);

// [rows, K] x [E, K, N] -> [rows, N], or [P, rows] x [rows, Q] -> [E, P, Q]. What `FillGaps` fills is not written.
Tensor torch_product(const Rows& rows, const Tensor& left, const Tensor& right);

// Some of a matrix's columns, as a view.
Tensor columns_of(Tensor matrix, int first, int count);

}  // namespace moefuse::ops
