// A product's work, by strips. A strip is 128 consecutive features of y, in parts: the halves of a line of 128, two
// lines of 64, or four of 32. The lines of a strip share the features of x that several of them need.
#pragma once

#include "common/block_sparse.h"
#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90::block_sparse {

constexpr int kStripWidth = 128, kMostParts = 4;

MOEFUSE_INLINE constexpr int part_width(int size) { return size < kSlab ? size : kSlab; }

// What one stage holds: as many features of x as a part is wide, and the blocks that multiply them.
struct Step {
  int feature;
  int block[kMostParts];  // -1 where there is none, or its gate is closed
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
