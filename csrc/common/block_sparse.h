// Products with a weight of square blocks, described without torch.
#pragma once

#include "common/pack.h"

namespace moefuse {

// The blocks of each block row, or of each block column.
struct BlockLines {
  struct alignas(8) Entry {
    int32_t position;  // along the line, in blocks
    int32_t block;     // in w
  };

  int count, length;       // lines, and positions in each
  const int32_t* starts;   // [count + 1]: line i has the entries from starts[i] up to starts[i + 1]
  const Entry* entries;    // [blocks], by rising position within a line
  const int32_t* by_size;  // [count]: the lines, those with most blocks first
};

// The blocks, dealt into patches whose gradients need few features of x and grad. One CTA makes a patch's gradients.
struct BlockPatches {
  struct alignas(16) Patch {
    static constexpr int kChunks = 24, kChunk = 32;  // It may have that many chunks of that many features.

    struct Chunk {
      uint32_t index : 24, is_grad : 8;
    };

    int32_t first, count;  // of its members
    Chunk chunks[kChunks];

    // How many blocks of `size` a CTA has registers for.
    static MOEFUSE_INLINE constexpr int capacity(int size) { return size == 8 ? 256 : 32768 / (size * size); }
  };

  struct alignas(8) Member {
    int32_t block;
    uint16_t row, column;  // where its features of x and of grad start among those of the patch's chunks
  };

  int count;
  const Member* members;  // [blocks]
  const Patch* patches;   // [count]
};

// A layout's tables, which lie in one int32 tensor. The counts come from the host and can be trusted. What the pointers
// lead to may be anything, and must cause neither an access out of bounds nor a hang.
struct BlockPlan {
  struct alignas(8) Place {
    int32_t row, column;
  };

  int size;  // of a block: 8, 16, 32, 64 or 128
  int blocks;
  BlockLines rows, columns;
  const Place* places;  // [blocks]
  BlockPatches patches;
};

// Activations [samples, features]. One stride is 1. The other one fits an int; it and `data` are multiples of 16 bytes.
struct Features {
  const void* data;
  int64_t sample_stride, feature_stride;

  MOEFUSE_INLINE bool lies_by_samples() const { return feature_stride == 1; }
};

// y = x · W + bias, or with `transposed` x · Wᵀ + bias, where block i of W is gate[i] · w[i]. A block whose gate is 0
// is not read. Every element of y is written.
struct SparseProduct {
  DType dtype;  // of x, w, bias and y
  BlockPlan plan;
  bool transposed;
  int samples;
  Features x, y;     // They lie the same way.
  const void* w;     // [blocks, size, size], dense
  const void* gate;  // [blocks], Real, or null
  const void* bias;  // for each feature of y, or null

  // One for each block of y's features.
  MOEFUSE_INLINE const BlockLines& lines() const { return transposed ? plan.rows : plan.columns; }
};

// With S[i] block i of the sum of xᵀ · grad over the time steps:
//
//   out[i] = alpha · gate[i] · S[i] + beta · out[i]        gate_grad[i] = the sum of S[i] ⊙ w[i]
struct SparseWeightGrad {
  struct TimeStep {
    Features x, grad;  // All of them, in every step, lie the same way.
    int samples;       // at least 1
  };

  DType dtype;  // of x, grad and w
  BlockPlan plan;
  const TimeStep* steps;  // in the host's memory
  int step_count;         // perhaps 0
  const void* gate;       // [blocks], Real, or null. Where it is 0, so is the first term, whatever S holds.
  double alpha, beta;
  Floats out;       // [blocks, size, size], dense, or null; not read if beta is 0
  const void* w;    // only for gate_grad
  void* gate_grad;  // [blocks], Real, or null
};

}  // namespace moefuse
