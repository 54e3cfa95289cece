// A warp of the direct kernel. It takes its share of a line's blocks through a pipeline of its own, in batches.
#pragma once

#include <algorithm>

#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/kernels.h"

namespace moefuse::cuda::block_sparse {

constexpr int kBatchBytes = 64;  // of depth, from one block or several

// The part of an open block that lies within one batch.
struct alignas(16) LinePiece {
  int feature;  // of x
  float gate;
  int64_t w_offset;
};

// A warp's work, which it has no registers to keep in.
struct Share {
  int first_entry;  // of the line
  int end;          // of the warp's pieces, which are counted along the line
  int column0;      // of the strip, within its blocks
  int feature0;     // of the strip, within y
  int sample0;
};

// One operand of a batch in shared memory. Its lines run the way they do in global memory.
template <class T, int kOuter, bool kDepthIsContiguous>
struct Operand {
  static constexpr int kBytes = kOuter * kBatchBytes, kLine = kDepthIsContiguous ? kBatchBytes : kOuter * sizeof(T);

  uint32_t address;

  static __device__ __forceinline__ uint32_t offset(uint32_t outer, uint32_t depth) {
    return kDepthIsContiguous ? swizzled<kLine>(outer, depth * sizeof(T)) : swizzled<kLine>(depth, outer * sizeof(T));
  }

  // What an instruction takes of kOctets times 8 outer places.
  template <int kOctets>
  __device__ __forceinline__ Fragment<T, 2 * kOctets> read(uint32_t outer0, uint32_t depth0) const {
    using Loads = Matrices<T, kDepthIsContiguous, 2 * kOctets>;
    const auto at = [](uint32_t matrix, uint32_t outer, uint32_t depth) {
      return offset(matrix % kOctets * 8 | outer, matrix / kOctets * kPack<T> | depth);
    };
    uint32_t words[2 * kOctets];
    Loads::load(words, shifted(address + Loads::lane_offset(at), offset(outer0, depth0)), at);
    return fragment<T>(words);
  }

  // Calls `copy(to, outer, depth)` for this lane's share of the packs.
  template <class Copy>
  __device__ __forceinline__ void fill(Copy copy) const {
    constexpr int kAcross = kLine / 16;
    const uint32_t line0 = threadIdx.x % kWarp / kAcross, place = threadIdx.x % kAcross * kPack<T>;
    const uint32_t first = address + swizzled<kLine>(line0, place * sizeof(T));
#pragma unroll
    for (int i = 0; i < kBytes / (16 * kWarp); ++i) {
      const uint32_t down = i * (kWarp / kAcross), line = down | line0;
      copy(shifted(first, swizzled<kLine>(down, 0)), kDepthIsContiguous ? line : place,
           kDepthIsContiguous ? place : line);
    }
  }
};

// The gate is applied in fp32, whose range it may need.
template <class Rows, class Columns>
__device__ __forceinline__ void add_gated(float (&sums)[4], const Rows& rows, const Columns& columns, int index,
                                          float gate) {
  float part[4] = {};
  accumulate(part, rows, columns, index);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += gate * part[i];
}

template <class T, int kWidth, bool kBySamples, bool kTransposed>
struct Worker {
  using X = Operand<T, kDirectSamples, kBySamples>;
  using W = Operand<T, kWidth, kTransposed>;
  static constexpr int kBatchDepth = kBatchBytes / sizeof(T), kPieceDepth = std::min(kWidth, kBatchDepth);
  static constexpr int kPieces = kBatchDepth / kPieceDepth;  // in a batch
  static constexpr int kStages = 2, kStageBytes = X::kBytes + W::kBytes;
  // The sums lie as y does, padded against bank conflicts.
  static constexpr int kAcross = kBySamples ? kWidth : kDirectSamples, kPitch = kAcross + (kBySamples ? 8 : 4);

  struct alignas(128) Memory {
    union {
      uint8_t stages[kStages][kStageBytes];
      float sums[kDirectSamples * kWidth / kAcross][kPitch];
    };
    LinePiece pieces[kWarp];
    Share share;
  };

  const SparseProduct& product;
  Memory& memory;
  float sums[kDirectSamples / 16][kWidth / 8][4] = {};

  // Lists the open ones of up to 32 pieces, and returns how many they are.
  __device__ __forceinline__ int list(int first) {
    const BlockLines::Entry* entries = product.lines().entries + memory.share.first_entry;
    const int end = memory.share.end, column0 = memory.share.column0;
    const int size = kWidth < kStrip ? kWidth : product.plan.size, depth = (first + lane_index()) * kPieceDepth;
    const auto entry = first + lane_index() < end ? entries[depth >> __ffs(size) - 1] : BlockLines::Entry{-1, -1};
    const float gate = gate_of(product, entry);
    const uint32_t open = __ballot_sync(kAllLanes, gate != 0);
    if (gate != 0) {
      const int inner = depth & size - 1, offset = kTransposed ? column0 * size + inner : inner * size + column0;
      memory.pieces[__popc(open & (1u << lane_index()) - 1)] = {entry.position * size + inner, gate,
                                                                int64_t{entry.block} * (size * size) + offset};
    }
    __syncwarp();
    return __popc(open);
  }

  // Beyond the last piece a batch is filled with zeros.
  __device__ __forceinline__ void fetch(uint32_t batch, int count) const {
    if (batch * kPieces < count) {
      const uint32_t stage = shared_address(memory.stages[batch % kStages]);
      const int size = kWidth < kStrip ? kWidth : product.plan.size;
      const LinePiece* pieces = memory.pieces + batch * kPieces;
      const int sample0 = memory.share.sample0, left = kPieces == 1 ? 1 : count - batch * kPieces;
      W{stage + X::kBytes}.fill([&](uint32_t to, uint32_t column, uint32_t depth) {
        const int piece = depth / kPieceDepth, inner = depth % kPieceDepth;
        const T* from = static_cast<const T*>(product.w) + pieces[min(piece, left - 1)].w_offset;
        copy_chunk_start(to, from + uint32_t(kTransposed ? column * size + inner : inner * size + column),
                         piece < left ? 16 : 0);
      });
      X{stage}.fill([&](uint32_t to, uint32_t outer, uint32_t depth) {
        const int piece = depth / kPieceDepth, feature = pieces[min(piece, left - 1)].feature + depth % kPieceDepth;
        const int sample = sample0 + outer;
        const int stride = kBySamples ? product.x.sample_stride : product.x.feature_stride;
        const int64_t index = kBySamples ? int64_t{sample} * stride + feature : int64_t{feature} * stride + sample;
        const int samples = piece < left ? max(product.samples - sample, 0) : 0;
        copy_chunk_start(to, static_cast<const T*>(product.x.data) + index,
                         kBySamples ? (samples ? 16 : 0) : min(samples, kPack<T>) * sizeof(T));
      });
    }
    commit_copies();
  }

  __device__ __forceinline__ void multiply(uint32_t batch, int count) {
    const X x{shared_address(memory.stages[batch % kStages])};
    const W w{x.address + X::kBytes};
#pragma unroll(kWidth < kStrip ? 2 : 1)
    for (int depth0 = 0; depth0 < kBatchDepth; depth0 += kDepth<T>) {
      const Fragment<T, 4> rows[] = {x.template read<2>(0, depth0), x.template read<2>(16, depth0)};
      const int piece = batch * kPieces + depth0 / kPieceDepth;
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet) {
        const auto columns = w.template read<1>(8 * octet, depth0);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          if constexpr (kPieceDepth >= kDepth<T>) {
            add_gated(sums[tile][octet], rows[tile], columns, 0, gate_at(piece, count));
          } else {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              const Fragment<T, 2> short_rows = {{rows[tile].word[2 * half], rows[tile].word[2 * half + 1]}};
              add_gated(sums[tile][octet], short_rows, columns, half, gate_at(piece + half, count));
            }
          }
        }
      }
    }
  }

  __device__ __forceinline__ float gate_at(int piece, int count) const {
    return kPieces == 1 || piece < count ? memory.pieces[piece].gate : 0.f;
  }

  __device__ __forceinline__ void run(int begin) {
    for (int first = begin; first < memory.share.end; first += kWarp) {
      const int count = list(first), batches = ceil_div(count, kPieces);
#pragma unroll 1
      for (int batch = -kStages; batch < batches; ++batch) {
        if (batch >= 0) {
          wait_for_copies<kStages - 1>();
          __syncwarp();
          multiply(batch, count);
          __syncwarp();
        }
        fetch(batch + kStages, count);
      }
    }
#pragma unroll
    for (int i = 0; i < kDirectSamples * kWidth / kWarp; ++i) {
      const int tile = i / 4 / (kWidth / 8), octet = i / 4 % (kWidth / 8);
      const int sample = 16 * tile + i % 4 / 2 * 8 + lane_index() / 4;
      const int column = 8 * octet + lane_index() % 4 * 2 + i % 2;
      (kBySamples ? memory.sums[sample][column] : memory.sums[column][sample]) = sums[tile][octet][i % 4];
    }
  }
};

}  // namespace moefuse::cuda::block_sparse
