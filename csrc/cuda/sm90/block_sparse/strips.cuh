// A product's work, by strips. A strip is consecutive features of y, a slab for each consumer warpgroup: the halves of
// a line of 128, or two lines of 64, which then share the slabs of x that both need.
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90::block_sparse {

// What one stage holds: a slab of x's features, and the blocks that multiply it.
struct Step {
  int feature;
  int block[kConsumerGroups];  // -1 where there is none, or its gate is closed
};

struct Strip {
  int feature;  // of y
  int first_step, steps;
};

struct Strips {
  struct Summary {
    int tickets;  // starts at zero
    int heavy;    // how many strips, from the first on, are far longer than the average
    float scale;  // of the sums, which undoes that of `gated`
  };

  int count;
  Strip* strips;  // the longest first
  Step* steps;    // by rising feature within a strip
  Summary* summary;
  void* gated;  // w times its gates, if it has any
};

// Launches the kernel that fills them in. Whatever the plan holds, the lists name only blocks and features that exist.
Strips list_strips(Context& context, const SparseProduct& product);

}  // namespace moefuse::cuda::sm90::block_sparse
