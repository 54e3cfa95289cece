// What the host's decisions and the kernels agree on.
#pragma once

#include "cuda/portable/gemm.h"
#include "cuda/scheduler.cuh"

namespace moefuse::cuda::portable {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kTileColumns = 2 * kSlab;
constexpr int kChunkBytes = 16;
constexpr int kMostTiles = 8;  // for each CTA, on average

// A multiprocessor should hold two CTAs, so that one multiplies while the other is in its epilogue. An A100 has room
// for two of this size, which fp32 results and integer weights need in any case.
constexpr int kSharedBytes = 80 * 1024;

// A float loop's stages: the bytes of depth in each, and the room for all. A GeForce card holds two lean CTAs.
struct Roomy {
  static constexpr int kLineBytes = 128, kSharedBytes = portable::kSharedBytes;
};
struct Lean {
  static constexpr int kLineBytes = 64, kSharedBytes = 48 * 1024;
};

MOEFUSE_INLINE bool lies_along_depth(const Operand& operand) { return operand.depth_stride == 1; }

struct Launch {
  Tiling tiling;
  Shape shape;
  bool wide;        // whether the epilogue takes fp32 values
  bool transposed;  // whether the result is stored column by column
};

// The main loops. T is the inputs' type.
template <class T, class Stages>
struct FloatLoop;
template <class T, bool kTransposed>
struct QuantizedLoop;

// Each file in instances/ compiles one.
template <class Loop, class AnyProduct, class Epilogues>
void launch_loop(Context& context, const AnyProduct& product, const Epilogues& epilogue, const Launch& launch);

}  // namespace moefuse::cuda::portable
