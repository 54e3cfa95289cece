// The weight as the streaming kernel reads it: for each strip of y, its open blocks in the order in which x passes,
// with their gates applied, cut into the operands of single steps.
#pragma once

#include "cuda/block_sparse/gate_scale.cuh"
#include "cuda/block_sparse/kernels.h"

namespace moefuse::cuda::block_sparse {

// A step multiplies `depth` features of x into `width` of a strip's.
struct StepShape {
  int depth, width;
  int halves;  // of the depth, 16 bytes each

  MOEFUSE_INLINE constexpr StepShape(int block_size, int element_bytes)
      : depth(block_size * element_bytes < 32 ? block_size : 32 / element_bytes),
        width(block_size < kStrip ? block_size : kStrip),
        halves(depth * element_bytes / 16) {}

  MOEFUSE_INLINE constexpr int lines() const { return kStrip / width; }
  MOEFUSE_INLINE constexpr int cells_in_chunk() const { return kChunk / depth * lines(); }
  // A lane's words of a step. They lie in runs of up to four, and a run of all the lanes comes before the next.
  MOEFUSE_INLINE constexpr int words() const { return width / 8 * halves; }
  MOEFUSE_INLINE constexpr int run() const { return words() < 4 ? words() : 4; }
};

struct Strips {
  struct alignas(16) Strip {
    int64_t first_step;
    int steps;
    int feature;  // its first one in y
  };

  int count, mask_words;
  Strip* strips;      // [count]
  uint32_t* masks;    // [count, mask_words]: a bit for each chunk of x that the strip needs
  uint32_t* cells;    // [steps]: the step's first feature of x, plus its line within the strip
  uint32_t* weights;  // [steps, 32 · words()]
  int* tickets;       // a counter, left at zero
  GateScale scale;    // of the weights
};

Strips pack_strips(Context& context, const SparseProduct& product);

}  // namespace moefuse::cuda::block_sparse
