// Copies each token's row to the places of its slots, for a product that would otherwise gather it many times over.
#pragma once

#include "common/product.h"
#include "cuda/context.h"

namespace moefuse::cuda {

// out[i] = source[gather.index[i]], or zeros if there is no such row. Sizes count chunks of 16 bytes.
struct SortRows {
  static constexpr int kChunkBytes = 16;

  Gather gather;
  int rows, width;
  const void* source;
  int64_t source_stride;
  void* out;  // dense

  void run(Context& context) const;
};

}  // namespace moefuse::cuda
